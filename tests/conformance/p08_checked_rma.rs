//! Point 8: RMA is checked.

use crate::assert_is;
use crate::support::*;

/// Small and large transfers may take different paths.
const LENGTHS: [usize; 2] = [64, 256 * KIB];

/// Runs `test` with a local region of ones and a remote one of twos, of each kind and length, and checks that
/// neither changes and that the connection lives on.
fn with_regions(link: &str, access: Access, test: impl Fn(&Pair, &Memory, &Memory)) {
    let pair = Pair::new(link);
    for (local, remote) in Kind::pairs() {
        for len in LENGTHS {
            let ours = Memory::holding(&pair.client, local, &vec![1; len], Access::Local);
            let theirs = Memory::holding(&pair.server, remote, &vec![2; len], access);
            test(&pair, &ours, &theirs);
            assert!(
                ours.contents() == vec![1; len] && theirs.contents() == vec![2; len],
                "{local:?}, {remote:?}, {len}"
            );
            pair.assert_works();
        }
    }
}

#[track_caller]
fn assert_both_fail(pair: &Pair, rma: Rma<'_>, fault: RmaFault) {
    pair.to_server.write(rma.message(b"never sent"), 1).unwrap();
    pair.to_server.read(rma.message(b"never sent"), Completion::Silent(2)).unwrap();
    assert_eq!([pair.client.sent(), pair.client.sent()], [1, 2].map(|context| (context, Err(Error::Rma(fault)))));
}

#[test]
fn a_range_out_of_bounds_fails_and_changes_nothing() {
    each_link(|link| {
        with_regions(link, Access::ReadWrite, |pair, ours, theirs| {
            for offset in [1, theirs.len() as u64, 1 << 32, u64::MAX] {
                assert_both_fail(
                    pair,
                    Rma::new(ours, theirs.handle(), ours.len()).remote_offset(offset),
                    RmaFault::Range,
                );
            }
        });
    });
}

#[test]
fn a_missing_right_fails_even_after_the_other_right_was_used() {
    each_link(|link| {
        let denied = Err(Error::Rma(RmaFault::Access));
        with_regions(link, Access::Local, |pair, ours, theirs| {
            assert_both_fail(pair, Rma::new(ours, theirs.handle(), ours.len()), RmaFault::Access);
        });
        with_regions(link, Access::Read, |pair, ours, theirs| {
            let scratch = pair.client.allocate(ours.len(), Access::Local).unwrap();
            pair.to_server.read(Rma::new(&scratch, theirs.handle(), ours.len()), Completion::Blocking).unwrap();
            assert_eq!(pair.to_server.write(Rma::new(ours, theirs.handle(), ours.len()), Completion::Blocking), denied);
        });
        with_regions(link, Access::Write, |pair, ours, theirs| {
            let same = Memory::holding(&pair.client, Kind::Allocated, &theirs.contents(), Access::Local);
            pair.to_server.write(Rma::new(&same, theirs.handle(), ours.len()), Completion::Blocking).unwrap();
            assert_eq!(pair.to_server.read(Rma::new(ours, theirs.handle(), ours.len()), Completion::Blocking), denied);
        });
    });
}

#[test]
fn a_handle_with_any_byte_changed_fails_even_after_the_true_one_was_used() {
    each_link(|link| {
        with_regions(link, Access::ReadWrite, |pair, ours, theirs| {
            let scratch = pair.client.allocate(ours.len(), Access::Local).unwrap();
            pair.to_server.read(Rma::new(&scratch, theirs.handle(), ours.len()), Completion::Blocking).unwrap();
            for index in 0..RemoteHandle::LEN {
                let mut bytes = theirs.handle().to_bytes();
                bytes[index] ^= 1;
                if let Ok(handle) = RemoteHandle::from_bytes(&bytes) {
                    assert_is!(
                        pair.to_server.write(Rma::new(ours, handle, ours.len()), Completion::Blocking),
                        Err(Error::Rma(_))
                    );
                }
            }
        });
    });
}

#[test]
fn a_handle_of_another_endpoint_fails() {
    each_link(|link| {
        let other = Endpoint::bind(link).unwrap();
        with_regions(link, Access::ReadWrite, |pair, ours, _| {
            for endpoint in [&other, &pair.client] {
                let foreign = Memory::new(endpoint, Kind::Allocated, ours.len(), Access::ReadWrite);
                assert_both_fail(pair, Rma::new(ours, foreign.handle(), ours.len()), RmaFault::Handle);
                assert!(foreign.contents() == vec![0; ours.len()]);
            }
        });
    });
}

#[test]
fn a_stale_handle_reaches_neither_the_old_memory_nor_its_successor() {
    each_link(|link| {
        with_regions(link, Access::ReadWrite, |pair, ours, _| {
            for kind in Kind::BOTH {
                let old = Memory::new(&pair.server, kind, ours.len(), Access::ReadWrite);
                let rma = Rma::new(ours, old.handle(), ours.len());
                pair.to_server.write(rma, Completion::Blocking).unwrap();
                let mut freed = old.deregister();
                freed.fill(0);
                let new = Memory::new(&pair.server, kind, ours.len(), Access::ReadWrite);
                assert_both_fail(pair, rma, RmaFault::Handle);
                assert!(new.contents() == vec![0; ours.len()] && freed == vec![0; freed.len()]);
            }
        });
    });
}

#[test]
fn a_failure_fails_the_fenced_rma_behind_it_but_not_later_ones() {
    each_link(|link| {
        with_regions(link, Access::ReadWrite, |pair, ours, theirs| {
            let good = Rma::new(ours, theirs.handle(), ours.len());
            pair.to_server.write(good.remote_offset(1), 1).unwrap();
            pair.to_server.write(good.fence().message(b"never sent"), 2).unwrap();
            assert_eq!(pair.client.sent(), (1, Err(Error::Rma(RmaFault::Range))));
            assert_eq!(pair.client.sent(), (2, Err(Error::Rma(RmaFault::Fenced))));
            let scratch = pair.client.allocate(1, Access::Local).unwrap();
            pair.to_server.read(Rma::new(&scratch, theirs.handle(), 1).fence(), Completion::Blocking).unwrap();
        });
    });
}

#[test]
fn an_operation_fails_with_its_registered_region_and_keeps_an_allocated_one_alive() {
    each_link(|link| {
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let remote = Remote::open(&endpoint, &echo.uri, 16 * MIB);
        let (handle, data) = (remote.handle(Kind::Registered), pattern(1, 16 * MIB));

        let source = Memory::holding(&endpoint, Kind::Allocated, &data, Access::Local);
        echo.freeze();
        remote.connection.write(Rma::new(&source, handle, data.len()), 1).unwrap();
        source.deregister();
        echo.thaw();
        assert_eq!(endpoint.sent(), (1, Ok(())));

        let target = Memory::new(&endpoint, Kind::Registered, data.len(), Access::Local);
        echo.freeze();
        remote.connection.read(Rma::new(&target, handle, data.len()), 2).unwrap();
        let mut freed = target.deregister();
        freed.fill(0);
        echo.thaw();
        assert_eq!(endpoint.sent(), (2, Err(Error::Rma(RmaFault::Deregistered))));

        let target = Memory::new(&endpoint, Kind::Allocated, data.len(), Access::Local);
        remote.connection.read(Rma::new(&target, handle, data.len()), Completion::Blocking).unwrap();
        assert!(target.contents() == data, "the first write did not land");
        assert!(freed == vec![0; data.len()], "deregistered memory was written");
    });
}

#[test]
fn a_stalled_reader_does_not_keep_a_dropped_region_in_memory() {
    const LEN: usize = 256 << 20;
    fn is_mapped(address: usize) -> bool {
        let number = |text: &str| usize::from_str_radix(text, 16).unwrap();
        std::fs::read_to_string("/proc/self/maps").unwrap().lines().any(|line| {
            let (start, end) = line.split_once(' ').unwrap().0.split_once('-').unwrap();
            (number(start)..number(end)).contains(&address)
        })
    }
    alone(|_| {
        let link = "tcp://127.0.0.1:0";
        let reader = Endpoint::builder().progress(Progress::Manual).bind(link).unwrap();
        let owner = Endpoint::builder().send_timeout(Some(ms(200))).bind(link).unwrap();
        let (connection, _accepted) = std::thread::scope(|scope| {
            let accepted = scope.spawn(|| owner.admit());
            (reader.reach(owner.uri()), accepted.join().unwrap())
        });
        let (ours, theirs) = (reader.allocate(LEN, Access::Local).unwrap(), owner.allocate(LEN, Access::Read).unwrap());
        connection.read(Rma::new(&ours, theirs.handle(), LEN), 1).unwrap();
        std::thread::sleep(ms(500));
        let middle = theirs.as_ptr().addr() + LEN / 2;
        assert!(is_mapped(middle));
        drop(theirs);
        eventually("the region is unmapped", || !is_mapped(middle));
    });
}

#[test]
fn the_first_half_of_a_handle_is_enough_only_for_a_peer_that_asked_for_that() {
    each_link(|link| {
        for (asks, outcome) in [(false, Err(Error::Rma(RmaFault::Handle))), (true, Ok(()))] {
            let client = Endpoint::builder().half_handles(asks);
            let pair = Pair::with(link, client, Endpoint::builder().half_handles(true), Attribute::ReliableOrdered);
            let (ours, theirs) = (pair.client.allocate(8, Access::Local), pair.server.allocate(8, Access::Write));
            let (ours, theirs) = (ours.unwrap(), theirs.unwrap());
            let half = RemoteHandle::from_bytes(&[&theirs.handle().to_bytes()[..16], &[0; 16]].concat()).unwrap();
            assert_eq!(pair.to_server.write(Rma::new(&ours, half, 8), Completion::Blocking), outcome);
        }
    });
}
