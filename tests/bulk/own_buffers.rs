//! Messages that are sent in parts, and that are received into the program's own buffer.

use fabricci::{Bytes, Inbox, Receiving, Work};

use crate::support::*;
use crate::{assert_is, is_all, pair_taking, taking};

const LEN: usize = 8 * MIB;

fn cut(data: &Bytes, step: usize) -> Vec<Bytes> {
    let parts = (0..data.len()).step_by(step).map(|at| data.slice(at..data.len().min(at + step)));
    parts.flat_map(|part| [Bytes::from(part.to_vec()), Bytes::new()]).collect()
}

#[test]
fn parts_of_any_number_and_length_arrive_as_one_message() {
    each_link(|link| {
        let pair = pair_taking(link, LEN);
        for (number, (len, step)) in (0..).zip([(100, 7), (65_536, 999), (65_537, 9), (LEN, MIB + 1), (MIB, 300)]) {
            let parts = cut(&message(number, len).into(), step);
            pair.to_server.send_parts(parts.clone(), Completion::Silent(0)).unwrap();
            assert!(pair.server.received() == message(number, len));
            let _operation = pair.to_server.start(Work::SendParts(&parts), None, None).unwrap();
            assert!(pair.server.received() == message(number, len));
        }
        pair.to_server.send_parts([], Completion::Blocking).unwrap();
        assert_eq!(pair.server.received(), b"");
        let too_long = [vec![0; LEN].into(), Bytes::from_static(b"!")];
        assert_is!(pair.to_server.send_parts(too_long, 0), Err(Error::TooLarge { .. }));
    });
}

#[test]
fn long_parts_are_kept_and_not_copied_until_they_have_left_or_are_recalled() {
    each_link(|link| {
        let pair = pair_taking(link, LEN);
        for recalls in [false, true] {
            let parts = cut(&message(1, LEN).into(), LEN / 2);
            pair.to_client.pause();
            let operation = pair.to_server.start(Work::SendParts(&parts), None, None).unwrap();
            assert!(!parts[2].is_unique());
            if recalls {
                operation.recall();
                assert!(parts[2].is_unique());
            }
            pair.to_client.resume();
            assert!(pair.server.received() == message(1, LEN));
            eventually("the parts are released", || parts[2].is_unique());
        }
    });
}

#[test]
fn messages_of_every_length_fill_a_buffer_and_one_that_does_not_fit_waits() {
    each_link(|link| {
        let pair = pair_taking(link, LEN);
        let mut inbox = pair.to_client.inbox().unwrap();
        let lens = [12, 65_536, 65_537, LEN, 100, MIB, MIB + 1, LEN, LEN - 1].repeat(3);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                (0..)
                    .zip(&lens)
                    .for_each(|(number, &len)| pair.to_server.send_blocking(&message(number, len)).unwrap());
                pair.to_server.disconnect();
            });
            let mut buffer = vec![0; LEN];
            for (number, &len) in (0..).zip(&lens) {
                if number % 4 == 0 {
                    let refused = inbox.recv_into(&mut buffer[..len - 1]);
                    assert_is!(refused, Err(Error::BufferTooSmall { needed, size, .. }) if (needed, size) == (len, len - 1));
                }
                assert_eq!(inbox.recv_into(&mut buffer), Ok(Some(len)));
                assert!(buffer[..len] == message(number, len));
            }
            assert_eq!([(); 2].map(|()| inbox.recv_into(&mut buffer)), [Ok(None), Ok(None)]);
        });
    });
}

/// Endpoints that move only when they are called, a connection's inbox, and a buffer that is posted to it.
struct ByHand {
    receiving: Option<Receiving>,
    inbox: Option<Inbox>,
    pair: Pair,
    buffer: *mut [u8],
}

#[allow(unsafe_code)]
impl ByHand {
    /// Sends message 1, and moves it until some of it is in the buffer. About a quarter has arrived before it is posted.
    fn halfway(link: &str) -> Self {
        let by_hand = || taking(4 * LEN).progress(Progress::Manual).linger(Duration::ZERO);
        let pair = Pair::with(link, by_hand(), by_hand(), Attribute::ReliableOrdered);
        let (inbox, buffer) = (pair.to_client.inbox().unwrap(), Box::into_raw(vec![0; 4 * LEN].into_boxed_slice()));
        pair.to_server.send_bytes(message(1, 4 * LEN).into(), Completion::Silent(0)).unwrap();
        let mut this = Self { receiving: None, inbox: Some(inbox), pair, buffer };
        (0..4).for_each(|_| this.step());
        // SAFETY: the buffer is freed last, and is looked at only between the calls that make progress.
        this.receiving = Some(unsafe { this.inbox.as_ref().unwrap().start_recv_into(buffer.cast(), buffer.len()) });
        assert_eq!(this.try_recv(), Err(Error::Empty));
        this.move_until("bytes land in the buffer", |this| !is_all(&this.buffer()[2 * LEN..][..64], 0));
        assert!(is_all(&this.buffer()[4 * LEN - 64..], 0), "it has all arrived");
        this
    }

    fn buffer(&self) -> &[u8] {
        // SAFETY: as above.
        unsafe { &*self.buffer }
    }

    fn try_recv(&mut self) -> fabricci::Result<Option<usize>> {
        self.receiving.as_mut().unwrap().try_recv()
    }

    /// Takes the buffer back, and overwrites it.
    fn cancel(&mut self) {
        self.receiving = None;
        // SAFETY: the endpoint is done with it.
        unsafe { &mut *self.buffer }.fill(9);
    }

    fn step(&self) {
        assert_is!(self.pair.client.get_event(), None);
        assert_is!(self.pair.server.get_event(), None);
    }

    fn move_until(&self, what: &str, holds: impl Fn(&Self) -> bool) {
        eventually(what, || holds(self) || (self.step(), false).1);
    }

    fn finish_arriving(&self) {
        self.move_until("the message is whole", |this| this.inbox.as_ref().unwrap().readiness().is_ready());
    }
}

#[allow(unsafe_code)]
impl Drop for ByHand {
    fn drop(&mut self) {
        self.receiving = None;
        // SAFETY: the endpoint is done with it.
        drop(unsafe { Box::from_raw(self.buffer) });
    }
}

#[test]
fn a_long_message_lands_in_the_buffer_while_it_arrives() {
    each_link(|link| {
        let mut by_hand = ByHand::halfway(link);
        by_hand.finish_arriving();
        assert_eq!(by_hand.try_recv(), Ok(Some(4 * LEN)));
        assert!(by_hand.buffer() == message(1, 4 * LEN));
    });
}

#[test]
fn a_message_that_has_landed_in_a_buffer_is_whole_for_whoever_takes_it_instead() {
    each_link(|link| {
        for (has_arrived, cancels, as_event) in (0..8).map(|bits| (bits & 1 != 0, bits & 2 != 0, bits & 4 != 0)) {
            let mut by_hand = ByHand::halfway(link);
            if has_arrived {
                by_hand.finish_arriving();
            }
            if cancels {
                by_hand.cancel();
            }
            let mut received = None;
            by_hand.inbox.take_if(|_| as_event);
            eventually("the message comes", || {
                assert_is!(by_hand.pair.client.get_event(), None);
                received = match (&by_hand.inbox, by_hand.pair.server.get_event()) {
                    (Some(inbox), None) => inbox.try_recv_shared().unwrap_or_default(),
                    (None, Some(OwnedEvent::Recv { data, .. })) => Some(data),
                    _ => None,
                };
                received.is_some()
            });
            assert!(received.unwrap()[..] == message(1, 4 * LEN), "{has_arrived} {cancels} {as_event}");
            assert!(!cancels || is_all(by_hand.buffer(), 9), "the buffer was written after it had been taken back");
        }
    });
}

#[test]
fn a_sender_that_dies_halfway_gives_an_error_and_no_message() {
    each_link(|link| {
        let mut sender = Process::spawn(link, |link| {
            let endpoint = taking(8 * LEN).progress(Progress::Manual).bind(link).unwrap();
            endpoint.reach(&Parent::hear()).send_bytes(vec![1; 8 * LEN].into(), 0).unwrap();
            Parent::tell("begun");
            Parent::hear();
        });
        let (endpoint, mut buffer) = (taking(8 * LEN).bind(link).unwrap(), vec![0; 8 * LEN]);
        sender.tell(endpoint.uri());
        let mut inbox = endpoint.admit().inbox().unwrap();
        sender.hear();
        assert_eq!(inbox.recv_into_timeout(&mut buffer, QUIET), Err(Error::TimedOut));
        sender.kill();
        assert_eq!(inbox.recv_into(&mut buffer), Err(Error::Disconnected));
    });
}

#[cfg(feature = "tokio")]
#[test]
fn tasks_feed_parts_and_receive_into_a_vector_and_cancelling_either_loses_nothing() {
    each_link(|link| {
        let pair = pair_taking(link, LEN);
        let mut inbox = pair.to_client.inbox().unwrap();
        let len = |number: u64| [100, LEN, 70_000, LEN][number as usize % 4];
        let feed = async {
            for number in 0..16 {
                let parts = cut(&message(number, len(number)).into(), MIB + 5);
                while tokio::time::timeout(ms(1), pair.to_server.feed_parts(parts.clone())).await.is_err() {}
            }
        };
        let read = async {
            let mut buffer = vec![0; LEN];
            for number in 0..16 {
                let received = loop {
                    match tokio::time::timeout(ms(1), inbox.recv_into_async(&mut buffer)).await {
                        Ok(received) => break received,
                        Err(_) => buffer.fill(9),
                    }
                };
                assert_eq!((received, buffer.len()), (Ok(Some(len(number))), LEN));
                assert!(buffer[..len(number)] == message(number, len(number)));
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { tokio::join!(feed, read) });
    });
}

#[test]
fn a_buffer_whose_message_another_reader_took_gets_the_next_whole() {
    each_link(|link| {
        let mut by_hand = ByHand::halfway(link);
        by_hand.finish_arriving();
        let taken = by_hand.inbox.as_ref().unwrap().try_recv_shared().unwrap();
        assert!(taken.unwrap()[..] == message(1, 4 * LEN));
        by_hand.pair.to_server.send_silent(&message(2, 12), 0).unwrap();
        by_hand.finish_arriving();
        assert_eq!(by_hand.try_recv(), Ok(Some(12)));
        assert_eq!(by_hand.buffer()[..12], message(2, 12));
    });
}
