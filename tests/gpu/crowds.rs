//! What staging costs, and how it holds up against peers that are greedy or frozen.

use fabricci::GpuMemory;

use crate::driver::{
    Buffer, LIBRARY, count, on_stand_in, register, split_allocation_at, stall, stand_in, with_library,
};
use crate::*;

const POOL: usize = 64 * MIB;

/// Writes and reads many small scattered pages, and gives the number of the driver's copy calls.
fn calls_for_pages(link: &str) -> usize {
    let (pair, bytes, pages) = (Pair::new(link), pattern(1, 4096 * KIB), scattered(4096, 3));
    let (ours, theirs) = (on_gpu(&pair.client, &bytes), on_gpu(&pair.server, &vec![0; bytes.len()]));
    let back = on_gpu(&pair.client, &vec![0; bytes.len()]);
    pair.to_server.write(Rma::pages(&ours, theirs.handle(), KIB, &pages, &pages), Completion::Blocking).unwrap();
    pair.to_server.read(Rma::pages(&back, theirs.handle(), KIB, &pages, &pages), Completion::Blocking).unwrap();
    assert!(back.seen() == bytes);
    assert_eq!((count(c"pinned_bytes"), count(c"pageable_copies"), count(c"unrelaxed_copies")), (2 * POOL, 0, 0));
    count(c"copy_calls")
}

#[test]
fn many_small_pages_take_few_calls_of_a_driver_that_has_batches() {
    for version in [12080, 13000] {
        // Each page is copied four times. At worst a frame of 16 of them is copied by itself.
        with_library(&stand_in(version), &links(), |link| assert!(calls_for_pages(link) <= 4 * 4096 / 16));
    }
    with_library(&stand_in(12000), &links(), |link| assert!(calls_for_pages(link) >= 4 * 4096));
}

/// Runs `test` on `sm` with a variable set.
fn with_variable(name: &str, value: &str, test: fn(&str)) {
    let library = stand_in(13000);
    let mut child = Process::spawn_with("sm://", test, |command| command.env(LIBRARY, &library).env(name, value));
    child.outcome(9 * PATIENCE).unwrap();
}

fn move_tiny_pages(link: &str) {
    let (pair, bytes, pages) = (Pair::new(link), pattern(1, 256 * KIB), scattered(16 << 10, 3));
    let (ours, theirs) = (on_gpu(&pair.client, &bytes), on_gpu(&pair.server, &vec![0; bytes.len()]));
    pair.to_server.write(Rma::pages(&ours, theirs.handle(), 16, &pages, &pages), Completion::Blocking).unwrap();
    assert!(theirs.seen() == bytes);
}

#[test]
fn no_call_of_the_driver_is_given_thousands_of_copies() {
    on_stand_in(move_tiny_pages);
}

#[test]
fn a_variable_turns_batches_off() {
    with_variable("CCI_GPU_BATCH", "1", |link| assert!(calls_for_pages(link) >= 4 * 4096));
    with_variable("CCI_GPU_BATCH", "off", |link| {
        let (endpoint, buffer) = (Endpoint::bind(link).unwrap(), Buffer::holding(b"any"));
        assert_names(&register(&endpoint, buffer.memory(), Access::Local).unwrap_err(), "CCI_GPU_BATCH");
    });
}

#[test]
fn copies_go_through_ordinary_memory_if_none_can_be_pinned() {
    with_variable("STAND_IN_CANNOT_PIN", "1", |link| {
        move_tiny_pages(link);
        assert_ne!(count(c"pageable_copies"), 0);
    });
}

#[test]
fn many_small_rmas_share_their_copies() {
    on_stand_in(|link| {
        let (pair, bytes) = (Pair::new(link), pattern(1, 512 * KIB));
        for (here, there) in [(Home::Gpu, Home::Adopted), (Home::Adopted, Home::Gpu)] {
            let ours = Subject::new(&pair.client, here, &bytes);
            let theirs = Subject::new(&pair.server, there, &vec![0; bytes.len()]);
            let before = count(c"copy_calls");
            stall(true);
            for at in scattered(512, 3).into_iter().map(|page| page as usize * KIB) {
                let rma = Rma::new(&ours, theirs.handle(), KIB).local_offset(at).remote_offset(at as u64);
                pair.to_server.write(rma, 0).unwrap();
            }
            if there == Home::Gpu {
                pair.to_server.send_silent(b"all have come", 0).unwrap();
                pair.server.received();
            }
            stall(false);
            (0..512).for_each(|_| assert_eq!(pair.client.sent(), (0, Ok(()))));
            assert!(theirs.seen() == bytes);
            assert!(count(c"copy_calls") - before <= 10, "{} calls", count(c"copy_calls") - before);
        }
    });
}

#[test]
fn no_copy_spans_two_allocations_that_lie_side_by_side() {
    const HALF: usize = 64 * KIB;
    on_stand_in(|link| {
        let (pair, buffer) = (Pair::new(link), Buffer::holding(&[0; 2 * HALF]));
        let starts = [buffer.address, buffer.address + HALF as u64];
        split_allocation_at(starts[1]);
        let halves = starts.map(|start| register(&pair.server, GpuMemory::cuda(start, HALF), Access::Write).unwrap());
        let ours = on_host(&pair.client, &[1; KIB]);
        stall(true);
        for _ in 0..64 {
            let end_of_first = Rma::new(&ours, halves[0].handle(), KIB).remote_offset((HALF - KIB) as u64);
            pair.to_server.write(end_of_first, 0).unwrap();
            pair.to_server.write(Rma::new(&ours, halves[1].handle(), KIB), 0).unwrap();
        }
        pair.to_server.send_silent(b"all have come", 0).unwrap();
        pair.server.received();
        stall(false);
        (0..128).for_each(|_| assert_eq!(pair.client.sent(), (0, Ok(()))));
        assert!(halves[0].to_vec().unwrap().ends_with(&[1; KIB]) && halves[1].to_vec().unwrap().starts_with(&[1; KIB]));
    });
}

#[test]
fn a_transfer_keeps_to_the_pace_of_a_stalled_gpu() {
    const LEN: usize = 160 * MIB;
    on_stand_in(|link| {
        let (pair, bytes) = (Pair::new(link), pattern(1, MIB));
        let (host, gpu) = (on_host(&pair.client, &bytes), on_gpu(&pair.server, &vec![0; MIB]));
        let pages = vec![0; LEN / MIB];
        for is_write in [true, false] {
            stall(true);
            match is_write {
                true => pair.to_server.write(Rma::pages(&host, gpu.handle(), MIB, &pages, &pages), 0).unwrap(),
                false => pair.to_client.read(Rma::pages(&gpu, host.handle(), MIB, &pages, &pages), 0).unwrap(),
            }
            let (before, initiator) = (resident_bytes(), if is_write { &pair.client } else { &pair.server });
            (0..3).for_each(|_| initiator.assert_quiet());
            assert!(resident_bytes() < before + 32 * MIB);
            stall(false);
            assert_eq!(initiator.sent(), (0, Ok(())));
            assert!(gpu.seen() == bytes);
        }
    });
}

fn resident_bytes() -> usize {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
}

#[test]
fn a_frozen_reader_leaves_the_pool_to_others_and_cannot_hold_up_deregistration() {
    const LEN: usize = 2 * POOL;
    on_stand_in(|link| {
        let pair = Pair::new(link);
        let child = Process::spawn(link, |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            let (connection, ours) = (endpoint.reach(&Parent::hear()), on_host(&endpoint, &vec![0; MIB]));
            let (theirs, pages) = (RemoteHandle::from_bytes(&endpoint.received()).unwrap(), vec![0; LEN / MIB]);
            connection.read(Rma::pages(&ours, theirs, MIB, &pages, &pages), 0).unwrap();
            Parent::hear();
        });
        child.tell(pair.server.uri());
        let (connection, bytes) = (pair.server.admit(), pattern(1, MIB));
        let source = on_gpu(&pair.server, &bytes);
        stall(true);
        connection.send_blocking(&source.handle().to_bytes()).unwrap();
        await_queued_copy();
        child.freeze();
        stall(false);
        pair.server.assert_quiet();

        let ours = on_host(&pair.client, &vec![0; MIB]);
        pair.to_server.read(Rma::new(&ours, source.handle(), MIB), Completion::Blocking).unwrap();
        assert!(ours.seen() == bytes);
        assert_eq!(count(c"pageable_copies"), 0);
        drop(source);
    });
}

#[test]
fn when_the_pool_is_spent_transfers_go_on_through_ordinary_memory() {
    const LEN: usize = 4 * MIB;
    on_stand_in(|link| {
        let (pair, bytes) = (Pair::new(link), pattern(1, LEN));
        let source = on_gpu(&pair.server, &bytes);
        let readers =
            [(); POOL / LEN + 2].map(|()| (pair.client.pair_with(&pair.server), on_host(&pair.client, &vec![0; LEN])));
        stall(true);
        for ((connection, _), ours) in &readers {
            connection.read(Rma::new(ours, source.handle(), LEN), 0).unwrap();
        }
        (0..2).for_each(|_| pair.client.assert_quiet());
        stall(false);
        readers.iter().for_each(|_| assert_eq!(pair.client.sent(), (0, Ok(()))));
        assert!(readers.iter().all(|(_, ours)| ours.seen() == bytes));
        assert!(count(c"pinned_bytes") == POOL && count(c"pageable_copies") > 0);
    });
}
