//! Long RMA on shared memory goes in small steps, between which everything else gets a turn.

use crate::common::*;
use crate::support::*;

/// What the processor copies in a few milliseconds.
const MOST_IN_A_CALL: usize = 2 * MIB;

/// How much of a zeroed region an RMA of ones has filled.
fn filled(region: &Region) -> usize {
    let pages: Vec<_> = (0..region.len()).step_by(64 * KIB).collect();
    let is_filled = |&offset: &usize| {
        let mut byte = [0];
        region.copy_out(offset, &mut byte).unwrap();
        byte != [0]
    };
    pages.partition_point(is_filled) * 64 * KIB
}

#[test]
fn no_call_copies_much_however_many_connections_write() {
    on_shared_memory(|link| {
        system::set_limit(rustix::process::Resource::Nofile, None);
        let (count, len) = size((32, 4 * MIB), (500, 16 * MIB));
        let server = Endpoint::bind(link).unwrap();
        let client = Endpoint::builder().progress(Progress::Manual).bind(link).unwrap();
        let connections: Vec<_> = (0..count).map(|_| client.pair_with(&server).0).collect();
        let source = Memory::holding(&client, Kind::Allocated, &vec![1; len], Access::Local);
        // The first 32 have a region each, whose filling is watched. The rest share one.
        let targets = [(); 33].map(|()| server.allocate(len, Access::Write).unwrap());

        let (mut copied, mut most, mut times) = (0, 0, Vec::new());
        let mut watch = |call: &mut dyn FnMut()| {
            let start = Instant::now();
            call();
            times.push(start.elapsed());
            let before = std::mem::replace(&mut copied, targets[..32].iter().map(filled).sum());
            most = most.max(copied - before);
        };
        for (index, connection) in connections.iter().enumerate() {
            watch(&mut || connection.write(Rma::new(&source, targets[index.min(32)].handle(), len), 0).unwrap());
        }
        let mut completed = 0;
        while completed < count {
            let check = |event: Event<'_>| assert!(matches!(event, Event::Send { result: Ok(()), .. }), "{event:?}");
            watch(&mut || completed += usize::from(client.try_poll(check).is_some()));
        }
        let [median, most_calls, worst] = percentiles(times, [50, 99, 100]);
        figure(link, format!("{count} writes: a call takes {median:.1?}, {most_calls:.1?} (99%), {worst:.1?} (worst)"));
        assert_eq!(copied, 32 * len);
        assert!(most <= MOST_IN_A_CALL, "one call copied {most} bytes");
    });
}

#[test]
fn a_small_message_waits_for_little_of_a_long_read_on_another_connection() {
    const LEN: usize = 64 * MIB;
    on_shared_memory(|link| {
        let (owner, talker) = (Endpoint::bind(link).unwrap(), Endpoint::bind(link).unwrap());
        let reader = Endpoint::builder().progress(Progress::Manual).bind(link).unwrap();
        let ((reading, _), (_, talking)) = (reader.pair_with(&owner), reader.pair_with(&talker));
        let source = Memory::holding(&owner, Kind::Allocated, &vec![1; LEN], Access::Read);
        let (mut amounts, mut times) = (Vec::new(), Vec::new());
        for _ in 0..size(1, 10) {
            let target = Memory::holding(&reader, Kind::Allocated, &vec![0; LEN], Access::Local);
            reading.read(Rma::new(&target, source.handle(), LEN), 0).unwrap();
            let mut is_reading = true;
            while is_reading {
                // The message comes as a call begins, which is the worst moment.
                let (before, start) = (filled(&target), Instant::now());
                let mut is_waiting = true;
                let mut take = |event: Option<OwnedEvent>| match event {
                    Some(OwnedEvent::Recv { .. }) => false,
                    Some(OwnedEvent::Send { result: Ok(()), .. }) => std::mem::take(&mut is_reading),
                    None => true,
                    other => panic!("unexpected {other:?}"),
                };
                take(reader.get_event());
                talking.send_silent(b"small", 0).unwrap();
                while is_waiting {
                    is_waiting = take(reader.get_event());
                }
                times.push(start.elapsed());
                amounts.push(filled(&target) - before);
            }
        }
        let ([median, worst], [most]) = (percentiles(times, [50, 100]), percentiles(amounts, [100]));
        figure(link, format!("beside a read: a message waits {median:.1?}, {worst:.1?} (worst), for {most} bytes"));
        assert!(most <= MOST_IN_A_CALL, "a message waited while {most} bytes were copied");
    });
}
