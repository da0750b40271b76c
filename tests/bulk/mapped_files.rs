//! Registered memory that maps a file, where a plain store or load can raise `SIGBUS`.
#![allow(unsafe_code)]

use std::fs::File;

use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::support::*;
use crate::{assert_is, shuffled};

const PAGE: usize = 4 * KIB;
const PAGES: u32 = 1024;
const LEN: usize = PAGES as usize * PAGE;

/// Maps a sparse file on a disk that has room for a quarter of it. Call it while the process has one thread.
fn file_on_a_small_disk() -> Option<(File, *mut u8)> {
    system::private_mounts().then(|| {
        system::run(&format!("mount -t tmpfs -o size={} small /dev/shm", LEN / 4));
        let file = File::create_new("/dev/shm/pool").unwrap();
        file.set_len(LEN as u64).unwrap();
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping replaces nothing.
        let start = unsafe { mmap(std::ptr::null_mut(), LEN, rights, MapFlags::SHARED, &file, 0) }.unwrap();
        (file, start.cast())
    })
}

#[test]
fn a_full_disk_or_a_shortened_file_fails_the_rma_and_kills_nobody() {
    each_link_alone(|link| {
        let Some((file, start)) = file_on_a_small_disk() else { return };
        let (pair, pages) = (Pair::new(link), shuffled(PAGES, 1));
        // SAFETY: the mapping is never removed, and nothing else refers to it.
        let mapped = unsafe { pair.server.register(start, LEN, Access::ReadWrite) }.unwrap();
        for kind in Kind::BOTH {
            let theirs = Memory::holding(&pair.client, kind, &pattern(1, LEN), Access::ReadWrite);
            let into_the_file = [
                pair.to_server.write(Rma::pages(&theirs, mapped.handle(), PAGE, &pages, &pages), Completion::Blocking),
                pair.to_server.write(Rma::new(&theirs, mapped.handle(), LEN), Completion::Blocking),
                pair.to_client.read(Rma::pages(&mapped, theirs.handle(), PAGE, &pages, &pages), Completion::Blocking),
                pair.to_client.read(Rma::new(&mapped, theirs.handle(), LEN), Completion::Blocking),
            ];
            for outcome in into_the_file {
                assert_is!(outcome, Err(Error::Rma(_)));
            }
        }
        assert_names(&mapped.copy_in(0, &pattern(1, LEN)).unwrap_err(), "full disk");

        file.set_len(PAGE as u64).unwrap();
        for kind in Kind::BOTH {
            let theirs = Memory::new(&pair.client, kind, LEN, Access::ReadWrite);
            let out_of_the_file = [
                pair.to_server.read(Rma::pages(&theirs, mapped.handle(), PAGE, &pages, &pages), Completion::Blocking),
                pair.to_server.read(Rma::new(&theirs, mapped.handle(), LEN), Completion::Blocking),
                pair.to_client.write(Rma::pages(&mapped, theirs.handle(), PAGE, &pages, &pages), Completion::Blocking),
                pair.to_client.write(Rma::new(&mapped, theirs.handle(), LEN), Completion::Blocking),
            ];
            for outcome in out_of_the_file {
                assert_is!(outcome, Err(Error::Rma(_)));
            }
        }
        assert_names(&mapped.to_vec().unwrap_err(), "cut short");
        pair.assert_works();
    });
}

/// A region that maps a file of ones, in an endpoint whose peer takes nothing until it is called.
fn mapped_beside_a_stalled_peer(link: &str) -> (Pair, File, Region, Memory) {
    const LONG: usize = 8 * LEN;
    let by_hand = Endpoint::builder().progress(Progress::Manual);
    let pair = Pair::with(link, Endpoint::builder(), by_hand, Attribute::ReliableOrdered);
    let file = File::from(rustix::fs::memfd_create("pool", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    file.set_len(LONG as u64).unwrap();
    // SAFETY: a new mapping replaces nothing. It is never removed, and nothing else refers to it.
    let mapped = unsafe {
        let start = mmap(std::ptr::null_mut(), LONG, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, &file, 0);
        pair.client.register(start.unwrap().cast(), LONG, Access::Local).unwrap()
    };
    mapped.copy_in(0, &vec![1; LONG]).unwrap();
    let target = Memory::new(&pair.server, Kind::Registered, LONG, Access::Write);
    for _ in 0..4 {
        pair.to_server.write(Rma::new(&mapped, target.handle(), MIB).message(b"warm"), Completion::Silent(0)).unwrap();
        assert_eq!(pair.server.received(), b"warm");
        assert_is!(pair.server.wait_event_timeout(ms(5)), None);
    }
    (pair, file, mapped, target)
}

#[test]
fn a_write_that_fails_halfway_no_longer_reads_its_source_once_it_has_completed() {
    let (pair, file, mapped, target) = mapped_beside_a_stalled_peer("sm://");
    file.set_len(300 * KIB as u64).unwrap();
    for _ in 0..40 {
        mapped.copy_in(0, &[1; 300 * KIB]).unwrap();
        pair.to_server.write(Rma::new(&mapped, target.handle(), 512 * KIB), 1).unwrap();
        let mut outcome = pair.client.wait_event_timeout(ms(5));
        while outcome.is_none() {
            assert_is!(pair.server.get_event(), None);
            outcome = pair.client.wait_event_timeout(ms(1));
        }
        assert_is!(outcome, Some(OwnedEvent::Send { result: Err(Error::Rma(RmaFault::Transfer)), .. }));
        mapped.copy_in(0, &[9; 300 * KIB]).unwrap();
        pair.to_server.send_silent(b"after", 0).unwrap();
        assert_eq!(pair.server.received(), b"after");
        assert!(!target.range(0, 512 * KIB).contains(&9));
    }
}

#[test]
fn a_file_that_is_cut_short_while_its_bytes_are_on_their_way_kills_nobody() {
    each_link_alone(|link| {
        for takes_it_back in [false, true] {
            let (pair, file, mapped, target) = mapped_beside_a_stalled_peer(link);
            for (context, len) in (1..).zip([512 * KIB, mapped.len()]) {
                pair.to_server.write(Rma::new(&mapped, target.handle(), len), context).unwrap();
            }
            std::thread::sleep(QUIET);
            file.set_len(0).unwrap();
            if takes_it_back {
                mapped.revoke();
            }
            eventually("the long write fails", || {
                drop(pair.server.get_event());
                matches!(pair.client.get_event(), Some(OwnedEvent::Send { result: Err(_), context: 2, .. }))
            });
        }
    });
}
