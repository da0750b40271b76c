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
