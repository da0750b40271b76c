//! Very many regions, very large ones, and regions that go away during a transfer.

use std::thread;

use rustix::process::Resource;

use crate::assert_is;
use crate::support::system::Usage;
use crate::support::*;

#[test]
fn thousands_of_regions_work_at_once_under_1024_descriptors() {
    fn count() -> u64 {
        size(2500, 10_000)
    }
    each_link_alone(|link| {
        system::set_limit(Resource::Nofile, Some(1024));
        for kind in Kind::BOTH {
            let mut owner = Process::spawn(link, |link| {
                let endpoint = Endpoint::bind(link).unwrap();
                Parent::tell(endpoint.uri());
                let (connection, kind) = (endpoint.admit(), Kind::BOTH[usize::from(endpoint.received()[0])]);
                let regions: Vec<_> = (0..count()).map(|_| Memory::new(&endpoint, kind, 4096, Access::Write)).collect();
                regions.iter().for_each(|region| connection.send_silent(&region.handle().to_bytes(), 0).unwrap());
                Parent::hear();
                (0..).zip(&regions).for_each(|(key, region)| assert!(region.contents() == pattern(key, 4096)));
            });
            let (endpoint, start) = (Endpoint::bind(link).unwrap(), Instant::now());
            let connection = endpoint.reach(&owner.hear());
            connection.send_blocking(&[kind as u8]).unwrap();
            let handles: Vec<_> =
                (0..count()).map(|_| RemoteHandle::from_bytes(&endpoint.received()).unwrap()).collect();
            let sources: Vec<_> =
                (0..count()).map(|key| Memory::holding(&endpoint, kind, &pattern(key, 4096), Access::Local)).collect();
            for (source, handle) in sources.iter().zip(handles) {
                connection.write(Rma::new(source, handle, 4096), 0).unwrap();
            }
            (0..count()).for_each(|_| endpoint.sent().1.unwrap());
            let descriptors = [Usage::of(owner.id()), Usage::ours()].map(|usage| usage.descriptors);
            figure(
                link,
                format!(
                    "{} {kind:?} regions written in {:.2?}; owner's and writer's descriptors {descriptors:?}",
                    count(),
                    start.elapsed()
                ),
            );
            assert!(descriptors.iter().all(|&used| used < 512), "the program is left few descriptors: {descriptors:?}");
            owner.tell("check");
            owner.finish();
        }
    });
}

/// The short form moves only the end of the region, across the 4 GiB mark.
#[test]
#[cfg(target_pointer_width = "64")]
fn one_rma_reaches_past_4_gib() {
    each_link_alone(|link| {
        const END: usize = 4097 * MIB;
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let from = size(END - 2 * MIB, 0);
        let pieces = || (from..END).step_by(MIB).map(|offset| (offset, pattern((offset / MIB) as u64, MIB)));
        for kind in Kind::BOTH {
            let remote = Remote::open(&endpoint, &echo.uri, END);
            let rma =
                |local| Rma::new(local, remote.handle(kind), END - from).local_offset(from).remote_offset(from as u64);
            let ours = Memory::new(&endpoint, kind, END, Access::Local);
            pieces().for_each(|(offset, piece)| ours.copy_in(offset, &piece).unwrap());
            let start = Instant::now();
            remote.connection.write(rma(&ours), Completion::Blocking).unwrap();
            let write = start.elapsed();
            pieces().for_each(|(offset, _)| ours.copy_in(offset, &vec![0; MIB]).unwrap());
            let start = Instant::now();
            remote.connection.read(rma(&ours), Completion::Blocking).unwrap();
            figure(
                link,
                format!("{} MiB, {kind:?}: write {write:.1?}, read {:.1?}", (END - from) / MIB, start.elapsed()),
            );
            pieces().for_each(|(offset, piece)| assert!(ours.range(offset, MIB) == piece, "damage at {offset}"));
            // An offset cut to 32 bits would have put the last piece here.
            remote.connection.read(Rma::new(&ours, remote.handle(kind), MIB), Completion::Blocking).unwrap();
            assert!(ours.range(0, MIB) == size(vec![0; MIB], pattern(0, MIB)));
            remote.connection.disconnect();
        }
    });
}

const LEN: usize = 4 * MIB;

/// An adapter may stop a transfer by closing its connection, so there each round has a new one.
fn reconnects(link: &str) -> bool {
    transport(link) == Transport::Verbs
}

/// Writes or reads each region that it is given, over and over, until that fails.
fn hammer(link: &str) {
    let endpoint = Endpoint::bind(link).unwrap();
    let connection = endpoint.reach(&Parent::hear());
    if reconnects(link) {
        // Soft-RoCE retries for ever a read that was refused halfway.
        connection.set_send_timeout(Some(ms(1500))).unwrap();
    }
    let data = pattern(1, LEN);
    let locals = Kind::BOTH.map(|kind| Memory::new(&endpoint, kind, LEN, Access::Local));
    loop {
        let order = endpoint.received();
        let (ours, writes) = (&locals[usize::from(order[32])], order[33] == 1);
        let rma = Rma::new(ours, RemoteHandle::from_bytes(&order[..32]).unwrap(), LEN);
        ours.copy_in(0, &data).unwrap();
        connection.send_silent(b"starting", 0).unwrap();
        let error = loop {
            match if writes {
                connection.write(rma, Completion::Blocking)
            } else {
                connection.read(rma, Completion::Blocking)
            } {
                Ok(()) => assert!(writes || ours.contents() == data, "a read of deregistered memory succeeded"),
                Err(error) => break error,
            }
        };
        if reconnects(link) {
            return assert_is!(error, Error::Rma(_) | Error::Disconnected | Error::TimedOut);
        }
        assert_is!(error, Error::Rma(_));
        connection.send_silent(b"refused", 0).unwrap();
    }
}

#[test]
fn deregistering_during_a_transfer_stops_it_even_if_the_peer_is_frozen_halfway() {
    each_link(|link| {
        let endpoint = Endpoint::bind(link).unwrap();
        let peer = Process::spawn(link, |link| {
            loop {
                hammer(link);
            }
        });
        let invite = || {
            peer.tell(endpoint.uri());
            endpoint.admit()
        };
        let (mut connection, mut random, data) = (invite(), Random::new(0), pattern(1, LEN));
        let rounds = size(32, 800);
        for round in 0..rounds {
            let [kind, their_kind, writes, frozen] = [0, 1, 2, 3].map(|bit| (round >> bit & 1) as u8);
            let region = Memory::holding(&endpoint, Kind::BOTH[usize::from(kind)], &data, Access::ReadWrite);
            connection.send_silent(&[&region.handle().to_bytes()[..], &[their_kind, writes]].concat(), 0).unwrap();
            assert_eq!(endpoint.received(), b"starting");
            thread::sleep(Duration::from_micros(random.below(5000) as u64));
            if frozen == 1 {
                peer.freeze();
            }
            let mut freed = region.deregister();
            let poison = vec![0xdd; freed.len()];
            freed.copy_from_slice(&poison);
            peer.thaw();
            if reconnects(link) {
                endpoint.disconnected();
                connection = invite();
            } else {
                assert_eq!(endpoint.received(), b"refused");
            }
            assert!(freed == poison, "deregistered memory was written in round {round}");
        }
        figure(link, format!("{rounds} deregistrations during transfers of 4 MiB, half with the peer frozen"));
    });
}
