//! Finds where the peer's records end, and limits those that hold no plain text.
//!
//! Such a record can be a key update of 27 bytes, which costs as much as 16 KiB of data. rustls limits only how many come
//! in a row.

const HEADER_LEN: usize = 5;
/// The records that are sent with one traffic key, which is at most 64 MiB. An update costs about as much as one record.
/// rustls by itself waits for 2^24, so that a fault in its updates would show only after hours.
pub(super) const RECORDS_PER_KEY: u32 = 4096;
/// The records with no plain text that a peer may send at once. A handshake has under ten. More let a stranger cost us more.
const ALLOWANCE: u32 = 64;
/// This many records with plain text earn one without. An honest peer needs a quarter of that for its key updates.
const RECORDS_PER_REFILL: u32 = RECORDS_PER_KEY / 4;
/// After the handshake, a record counts once for each this many bytes, since one can hold hundreds of session tickets.
const CHARGE_LEN: usize = 64;

#[derive(Default)]
pub(super) struct IncomingRecords {
    /// As much of the current record's header as has come, and how much of the whole record.
    header: [u8; HEADER_LEN],
    taken: usize,
    with_text: u32,
    /// How much of [`ALLOWANCE`] is used. Answers that the peer owes us take it below zero.
    used: i64,
}

impl IncomingRecords {
    /// Splits off what belongs to the current record. If that completes the record, also gives its length.
    pub(super) fn take<'a>(&mut self, bytes: &mut &'a [u8]) -> (&'a [u8], Option<usize>) {
        self.header.iter_mut().skip(self.taken).zip(*bytes).for_each(|(place, &byte)| *place = byte);
        // Until the header is whole this is wrong, but more than `bytes` can complete.
        let len = HEADER_LEN + usize::from(u16::from_be_bytes([self.header[3], self.header[4]]));
        let part;
        (part, *bytes) = bytes.split_at(bytes.len().min(len - self.taken));
        self.taken = (self.taken + part.len()) % len;
        (part, (self.taken == 0).then_some(len))
    }

    pub(super) fn count_with_text(&mut self) {
        self.with_text = self.with_text.wrapping_add(1);
        if self.with_text.is_multiple_of(RECORDS_PER_REFILL) && self.used > 0 {
            self.used -= 1;
        }
    }

    /// Returns whether the peer was allowed this record.
    pub(super) fn count_without_text(&mut self, len: usize, is_of_handshake: bool) -> bool {
        self.used += if is_of_handshake { 1 } else { len.div_ceil(CHARGE_LEN) as i64 };
        self.used <= ALLOWANCE.into()
    }

    /// We have updated our key, which the peer answers with an update of its own.
    pub(super) fn expect_answer(&mut self) {
        self.used -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY_UPDATE_LEN: usize = 27;

    #[test]
    fn records_end_at_the_same_places_however_the_bytes_are_cut() {
        let lens = [300, 0, 1, 0, 0, 700, 22];
        let record = |len: u16| [&[0x17, 3, 3][..], &len.to_be_bytes(), &vec![0xff; len.into()]].concat();
        let stream = lens.map(record).concat();
        for cut in 1..=stream.len() {
            let (mut records, mut found) = (IncomingRecords::default(), Vec::new());
            for mut bytes in stream.chunks(cut) {
                while !bytes.is_empty() {
                    found.extend(records.take(&mut bytes).1);
                }
            }
            assert_eq!(found, lens.map(|len| HEADER_LEN + usize::from(len)), "cut every {cut} bytes");
        }
    }

    #[test]
    fn honest_key_updates_never_use_up_the_allowance_and_data_saves_none_up() {
        let mut records = IncomingRecords::default();
        (0..1000).for_each(|_| records.expect_answer());
        assert!((0..1000).all(|_| records.count_without_text(KEY_UPDATE_LEN, false)));
        for _ in 0..200 {
            (0..RECORDS_PER_KEY).for_each(|_| records.count_with_text());
            assert!(records.count_without_text(KEY_UPDATE_LEN, false));
        }
        assert!(!(0..ALLOWANCE).all(|_| records.count_without_text(KEY_UPDATE_LEN, false)));
    }
}
