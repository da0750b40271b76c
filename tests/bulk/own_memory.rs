//! Regions of the program's vectors and bytes, and empty ones.

use crate::support::*;
use crate::{assert_is, is_all};

#[test]
fn an_adopted_vector_is_written_where_it_lies_and_comes_back() {
    each_link(|link| {
        let pair = Pair::new(link);
        for len in [1, 100_001, 9 * MIB] {
            let (data, vector) = (pattern(len as u64, len), vec![0; len]);
            let start = vector.as_ptr();
            let (ours, theirs) =
                (pair.client.share(data.clone()).unwrap(), pair.server.adopt(vector, Access::Write).unwrap());
            let rma = Rma::new(&ours, theirs.handle(), len);
            pair.to_server.write(rma, Completion::Blocking).unwrap();
            let vector = theirs.into_vec().unwrap();
            assert!(vector.as_ptr() == start && vector == data);
            assert_eq!(pair.to_server.write(rma, Completion::Blocking), Err(Error::Rma(RmaFault::Handle)));
            assert!(ours.into_vec().unwrap() == data);
        }
    });
}

#[test]
fn a_revoked_region_shuts_peers_out_and_keeps_its_bytes() {
    each_link(|link| {
        let pair = Pair::new(link);
        let (ours, theirs) =
            (pair.client.share(vec![7; 10]).unwrap(), pair.server.allocate(20, Access::Write).unwrap());
        let rma = Rma::new(&ours, theirs.handle(), 10);
        pair.to_server.write(rma, Completion::Blocking).unwrap();
        theirs.revoke();
        theirs.revoke();
        let late = pair.to_server.write(rma.remote_offset(10), Completion::Blocking);
        assert_eq!(late, Err(Error::Rma(RmaFault::Handle)));
        assert_eq!(theirs.to_vec(), Ok([[7; 10], [0; 10]].concat()));
    });
}

#[test]
fn a_vector_comes_back_after_its_endpoint_is_gone() {
    each_link(|link| {
        let region = Endpoint::bind(link).unwrap().adopt(vec![7; 10], Access::ReadWrite).unwrap();
        assert_eq!(region.into_vec(), Ok(vec![7; 10]));
    });
}

#[test]
fn shared_bytes_are_read_and_never_written() {
    static CONSTANT: [u8; 100_000] = [5; 100_000];
    each_link(|link| {
        let pair = Pair::new(link);
        let shared = pair.server.share(&CONSTANT[..]).unwrap();
        let ours = pair.client.adopt(vec![0; CONSTANT.len()], Access::Read).unwrap();
        let rma = Rma::new(&ours, shared.handle(), CONSTANT.len());
        pair.to_server.read(rma, Completion::Blocking).unwrap();
        assert_eq!(pair.to_server.write(rma, Completion::Blocking), Err(Error::Rma(RmaFault::Access)));
        let read = pair.to_client.read(Rma::new(&shared, ours.handle(), 1), 0);
        let window = shared.window(&pair.to_client, Access::ReadWrite, [0..1, 2..3]).map(drop);
        for refused in [read, shared.copy_in(0, b"x"), window] {
            assert_names(&refused.unwrap_err(), "read-only");
        }
        assert!(is_all(&ours.into_vec().unwrap(), 5));
    });
}

#[test]
fn nothing_touches_a_vector_that_is_taken_back_in_mid_transfer() {
    const LEN: usize = 32 * MIB;
    each_link(|link| {
        let pair = Pair::new(link);
        for (kind, is_read) in Kind::BOTH.into_iter().flat_map(|kind| [(kind, true), (kind, false)]) {
            let theirs = Memory::holding(&pair.server, kind, &vec![1; LEN], Access::ReadWrite);
            let ours = pair.client.adopt(vec![2; LEN], Access::Local).unwrap();
            let rma = Rma::new(&ours, theirs.handle(), LEN);
            if is_read { pair.to_server.read(rma, 0) } else { pair.to_server.write(rma, 0) }.unwrap();
            let mut vector = ours.into_vec().unwrap();
            vector.fill(3);
            let (_, outcome) = pair.client.sent();
            assert_is!(outcome, Ok(()) | Err(Error::Rma(RmaFault::Deregistered)));
            pair.assert_works();
            assert!(is_all(&vector, 3) && !theirs.contents().contains(&3));
        }
        pair.assert_rma_works(100_000);
    });
}

#[test]
fn a_message_can_follow_a_fence_with_no_data() {
    each_link(|link| {
        let pair = Pair::new(link);
        for (local, remote) in Kind::pairs() {
            let ours = Memory::holding(&pair.client, local, &pattern(1, 2 * MIB), Access::Local);
            let theirs = Memory::new(&pair.server, remote, 2 * MIB, Access::Write);
            let (nothing, nowhere) = (
                Memory::new(&pair.client, local, 0, Access::Local),
                Memory::new(&pair.server, remote, 0, Access::ReadWrite),
            );
            assert!(nothing.is_empty() && nowhere.to_vec() == Ok(vec![]));
            let empty = Rma::new(&nothing, nowhere.handle(), 0);
            pair.to_server.write(Rma::new(&ours, theirs.handle(), 2 * MIB), Completion::Silent(0)).unwrap();
            pair.to_server.write(empty.fence().message(b"written"), Completion::Silent(0)).unwrap();
            assert_eq!(pair.server.received(), b"written");
            assert!(theirs.contents() == ours.contents());
            pair.to_server.read(empty.message(b"read"), Completion::Blocking).unwrap();
            assert_eq!(pair.server.received(), b"read");
            drop(nowhere);
            assert_eq!(
                pair.to_server.write(empty.message(b"no"), Completion::Blocking),
                Err(Error::Rma(RmaFault::Handle))
            );
        }
        pair.assert_works();
    });
}
