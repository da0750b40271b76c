//! Memory that an adapter pins: read-only pages, and a fork.
#![allow(unsafe_code)]

use std::io::{self, Read};

use fabricci::RmaMethod;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::support::*;

const LEN: usize = 256 * KIB;

/// Bytes in pages that nothing can write.
fn sealed(bytes: &[u8]) -> &'static [u8] {
    // SAFETY: the mapping is new, is never unmapped, and is filled before it is sealed.
    unsafe {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        let start = mm::mmap_anonymous(std::ptr::null_mut(), bytes.len(), rights, MapFlags::PRIVATE).unwrap();
        start.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
        mm::mprotect(start, bytes.len(), MprotectFlags::READ).unwrap();
        std::slice::from_raw_parts(start.cast(), bytes.len())
    }
}

#[test]
fn read_only_memory_is_read_by_peers_and_written_from() {
    each_link(|link| {
        let (pair, data) = (Pair::new(link), sealed(&pattern(1, LEN)));
        // SAFETY: the pages last for ever, and nothing is asked to write them.
        let registered = unsafe { pair.server.register(data.as_ptr().cast_mut(), LEN, Access::Read) };
        for region in [registered.unwrap(), pair.server.share(data).unwrap()] {
            let [read, written] = [(); 2].map(|()| Memory::new(&pair.client, Kind::Allocated, LEN, Access::Write));
            pair.to_server.read(Rma::new(&read, region.handle(), LEN), Completion::Blocking).unwrap();
            pair.to_client.write(Rma::new(&region, written.handle(), LEN), Completion::Blocking).unwrap();
            assert!(read.contents() == data && written.contents() == data);
            if transport(link) == Transport::Verbs && std::env::var("FI_MR_CACHE_MAX_COUNT").as_deref() == Ok("0") {
                assert_eq!(
                    [&pair.to_server, &pair.to_client].map(Connection::rma_method),
                    [Some(RmaMethod::Native); 2]
                );
            }
        }
    });
}

#[test]
fn a_parent_keeps_its_packets_and_regions_while_a_forked_child_lives() {
    each_link_alone(|link| {
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let remote = Remote::open(&endpoint, &echo.uri, LEN);
        remote.exercise(&endpoint);
        let regions = Kind::BOTH.map(|kind| Memory::holding(&endpoint, kind, &pattern(0, LEN), Access::Local));
        let (mut reader, mut writer) = io::pipe().unwrap();
        let child = system::fork(|| _ = reader.read(&mut [0]));
        // Enough to use every receive buffer twice.
        (0..150).for_each(|_| round_trip(&endpoint, &remote.connection));
        for (key, region) in (1..).zip(&regions) {
            let rma = Rma::new(region, remote.handle(Kind::Allocated), LEN);
            region.copy_in(0, &pattern(key, LEN)).unwrap();
            remote.connection.write(rma, Completion::Blocking).unwrap();
            region.copy_in(0, &vec![0; LEN]).unwrap();
            remote.connection.read(rma, Completion::Blocking).unwrap();
            assert!(region.contents() == pattern(key, LEN));
        }
        io::Write::write_all(&mut writer, &[0]).unwrap();
        system::await_fork(child);
    });
}

/// The strict provider's `+map-cache` aborts if the old pages go without its knowing.
#[test]
fn a_region_at_the_address_of_a_dropped_one_has_its_own_pages() {
    each_link_alone(|link| {
        let pair = Pair::new(link);
        for key in 0..3 {
            let ours = Memory::holding(&pair.client, Kind::Allocated, &pattern(key, LEN), Access::Local);
            let theirs = Memory::new(&pair.server, Kind::Allocated, LEN, Access::Write);
            pair.to_server.write(Rma::new(&ours, theirs.handle(), LEN), Completion::Blocking).unwrap();
            assert!(theirs.contents() == pattern(key, LEN));
        }
    });
}

#[test]
fn packet_buffers_are_kept_from_children_even_if_the_provider_registers_none() {
    each_link_alone(|link| {
        let _endpoint = Endpoint::bind(link).unwrap();
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let is_kept = |line: &str| line.starts_with("VmFlags:") && line.contains(" dc");
        assert!(provider(link).is_none() || maps.lines().any(is_kept));
    });
}
