//! What must wait for a copy that is late, and what must not.

use std::os::fd::AsFd;
use std::thread;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::driver::{Buffer, count, on_stand_in, register, stall};
use crate::*;

/// Checks that `call` returns only once the stalled GPU has gone on, and then leaves it nothing to do.
#[track_caller]
fn assert_waits_for_gpu(call: impl FnOnce() + Send, meanwhile: impl FnOnce()) {
    await_queued_copy();
    thread::scope(|scope| {
        let caller = scope.spawn(|| (call(), count(c"queued")).1);
        thread::sleep(QUIET);
        meanwhile();
        let returned_early = caller.is_finished();
        stall(false);
        assert!(!returned_early && caller.join().unwrap() == 0);
    });
}

#[test]
fn a_writes_completion_its_message_and_the_messages_after_that_wait_for_the_copy() {
    on_stand_in(|link| {
        let taking = || Endpoint::builder().max_send_size(MIB);
        let pair = Pair::with(link, taking(), taking(), Attribute::ReliableOrdered);
        for len in [100, MIB] {
            let bytes = pattern(1, len);
            let (ours, theirs) = (on_host(&pair.client, &bytes), on_gpu(&pair.server, &vec![0; len]));
            stall(true);
            pair.to_server.write(Rma::new(&ours, theirs.handle(), len), 0).unwrap();
            pair.to_server.send(b"says nothing of the write", 1).unwrap();
            pair.to_server.write(Rma::new(&ours, theirs.handle(), 0).message(b"done"), 2).unwrap();
            pair.to_server.send(b"later", 3).unwrap();
            pair.to_server.send(&message(1, MIB), 4).unwrap();
            assert_eq!(pair.server.received(), b"says nothing of the write");
            pair.server.assert_quiet();
            assert_is!(pair.client.get_event(), None);
            stall(false);
            assert_eq!(pair.server.received(), b"done");
            assert!(theirs.seen() == bytes);
            assert_eq!((pair.server.received(), number_of(&pair.server.received())), (b"later".to_vec(), 1));
            (0..5).for_each(|context| assert_eq!(pair.client.sent(), (context, Ok(()))));
        }
    });
}

#[test]
fn a_reads_completion_its_message_and_a_fence_wait_for_the_copy() {
    on_stand_in(|link| {
        let (pair, bytes) = (Pair::new(link), pattern(1, MIB));
        let (ours, theirs) = (on_gpu(&pair.client, &vec![0; MIB]), on_host(&pair.server, &bytes));
        let (flag, mark) = (on_host(&pair.client, &[0]), on_host(&pair.server, &[1]));
        let read = Rma::new(&ours, theirs.handle(), MIB);
        for follower in ["completion message", "message", "fence"] {
            stall(true);
            pair.to_server
                .read(if follower == "completion message" { read.message(b"read") } else { read }, 0)
                .unwrap();
            match follower {
                "fence" => pair.to_server.read(Rma::new(&flag, mark.handle(), 1).fence().message(b"read"), 1).unwrap(),
                "message" => pair.to_server.send(b"read", 1).unwrap(),
                _ => pair.to_server.read(Rma::new(&ours, theirs.handle(), 0), 1).unwrap(),
            }
            await_queued_copy();
            pair.client.assert_quiet();
            assert!(pair.server.get_event().is_none() && flag.seen() == [0], "a {follower} went ahead");
            stall(false);
            assert_eq!(pair.client.sent(), (0, Ok(())));
            assert!(ours.seen() == bytes);
            assert_eq!((pair.client.sent(), pair.server.received()), ((1, Ok(())), b"read".to_vec()));
        }
    });
}

#[test]
fn other_connections_carry_on_while_every_kind_of_copy_is_stalled() {
    on_stand_in(|link| {
        let pair = Pair::new(link);
        let (ours, theirs) = (on_gpu(&pair.client, &vec![1; MIB]), on_gpu(&pair.server, &vec![2; MIB]));
        let (near, far) = (on_host(&pair.client, &vec![3; MIB]), on_host(&pair.server, &vec![4; MIB]));
        let others = [(); 4].map(|()| pair.client.pair_with(&pair.server));
        stall(true);
        others[0].0.write(Rma::new(&ours, far.handle(), MIB), 0).unwrap();
        others[1].0.read(Rma::new(&ours, far.handle(), MIB), 0).unwrap();
        others[2].0.write(Rma::new(&near, theirs.handle(), MIB), 0).unwrap();
        others[3].0.read(Rma::new(&near, theirs.handle(), MIB), 0).unwrap();
        thread::scope(|scope| {
            let copying = scope.spawn(|| theirs.copy_in(0, b"stalled too"));
            pair.client.assert_quiet();
            pair.assert_works();
            pair.assert_rma_works(100_000);
            assert!(!copying.is_finished());
            stall(false);
        });
        (0..4).for_each(|_| assert_eq!(pair.client.sent(), (0, Ok(()))));
    });
}

#[test]
fn a_finished_copy_makes_the_descriptor_readable_and_leaves_it_quiet() {
    on_stand_in(|link| {
        let manual = Endpoint::builder().progress(Progress::Manual);
        let pair = Pair::with(link, Endpoint::builder(), manual, Attribute::ReliableOrdered);
        let is_readable = |time: Duration| {
            let (descriptor, time) = (pair.server.as_fd(), Timespec::try_from(time).unwrap());
            poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&time)) == Ok(1)
        };
        let await_quiet = || eventually("it is quiet", || pair.server.get_event().is_none() && !is_readable(QUIET));
        let (ours, theirs) = (on_host(&pair.client, b"late"), on_gpu(&pair.server, &[0; 4]));
        stall(true);
        pair.to_server.write(Rma::new(&ours, theirs.handle(), 4).message(b"done"), 0).unwrap();
        eventually("the write has come", || pair.server.get_event().is_none() && count(c"queued") != 0);
        await_quiet();
        stall(false);
        eventually("the copy has finished", || count(c"queued") == 0);
        assert!(is_readable(ms(500) * slowdown()));
        assert_eq!((pair.server.received(), theirs.seen()), (b"done".to_vec(), b"late".to_vec()));
        await_quiet();
    });
}

#[test]
fn taking_memory_back_waits_for_its_copies_with_the_endpoint_unlocked() {
    const LEN: usize = 24 * MIB;
    on_stand_in(|link| {
        for (way, is_write) in
            [("window", true), ("region", true), ("region", false), ("local", true), ("local", false)]
        {
            let (pair, buffer) = (Pair::new(link), Buffer::holding(&vec![2; LEN]));
            let (owner, other) =
                if way == "local" { (&pair.client, &pair.server) } else { (&pair.server, &pair.client) };
            let (region, host) =
                (register(owner, buffer.memory(), Access::ReadWrite).unwrap(), on_host(other, &vec![1; LEN]));
            let window =
                (way == "window").then(|| region.window(&pair.to_client, Access::Write, Some(0..LEN)).unwrap());
            let (rma, fault) = match &window {
                Some(window) => (Rma::new(&host, window.handle(), LEN), RmaFault::Handle),
                None if way == "region" => (Rma::new(&host, region.handle(), LEN), RmaFault::Handle),
                None => (Rma::new(&region, host.handle(), LEN), RmaFault::Deregistered),
            };
            let (spare, rma) = (pair.client.pair_with(&pair.server), rma.message(b"never"));
            stall(true);
            if is_write { pair.to_server.write(rma, 0) } else { pair.to_server.read(rma, 0) }.unwrap();
            assert_waits_for_gpu(
                || window.map_or_else(|| region.revoke(), drop),
                || {
                    assert_eq!(
                        (spare.0.send_blocking(b"meanwhile"), pair.server.received()),
                        (Ok(()), b"meanwhile".into())
                    )
                },
            );
            buffer.set(&vec![9; LEN]);
            assert_eq!(pair.client.sent(), (0, Err(Error::Rma(fault))), "{way} {is_write}");
            pair.assert_works();
            assert!(buffer.seen() == vec![9; LEN] && !host.seen().contains(&9), "{way} {is_write}");
            drop(region);
        }
    });
}

#[test]
fn dropping_the_endpoint_waits_for_its_copies() {
    on_stand_in(|link| {
        let hasty = Endpoint::builder().linger(Duration::ZERO);
        let Pair { client, server, to_server, .. } =
            Pair::with(link, Endpoint::builder(), hasty, Attribute::ReliableOrdered);
        let (ours, theirs) = (on_host(&client, &[1; 100]), on_gpu(&server, &[0; 100]));
        stall(true);
        to_server.write(Rma::new(&ours, theirs.handle(), 100), 0).unwrap();
        assert_waits_for_gpu(|| drop(server), || ());
        assert_eq!((count(c"streams"), count(c"pinned_bytes")), (0, 0));
    });
}

#[test]
fn the_end_of_a_connection_comes_after_its_copies_and_their_messages() {
    on_stand_in(|link| {
        let endpoint = Endpoint::bind(link).unwrap();
        let mut child = Process::spawn(link, |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            let (connection, ours) = (endpoint.reach(&Parent::hear()), on_host(&endpoint, b"last"));
            let theirs = RemoteHandle::from_bytes(&endpoint.received()).unwrap();
            connection.send_blocking(&ours.handle().to_bytes()).unwrap();
            Parent::hear();
            connection.write(Rma::new(&ours, theirs, 4).message(b"done"), 0).unwrap();
            Parent::hear();
        });
        child.tell(endpoint.uri());
        let (connection, written, read) = (endpoint.admit(), on_gpu(&endpoint, &[0; 4]), on_gpu(&endpoint, &[0; 4]));
        connection.send_blocking(&written.handle().to_bytes()).unwrap();
        let source = RemoteHandle::from_bytes(&endpoint.received()).unwrap();
        stall(true);
        connection.read(Rma::new(&read, source, 4), 7).unwrap();
        await_queued_copy();
        child.tell("write");
        eventually("the message has arrived", || connection.counters().unwrap().messages_received == 2);
        child.kill();
        endpoint.assert_quiet();
        stall(false);
        assert_eq!((endpoint.sent(), endpoint.received()), ((7, Ok(())), b"done".to_vec()));
        assert_eq!(endpoint.disconnected(), DisconnectReason::Lost);
        assert_eq!([written.seen(), read.seen()], [b"last"; 2]);
    });
}

#[test]
fn a_revoked_region_waits_for_no_later_copy() {
    on_stand_in(|link| {
        let pair = Pair::new(link);
        let (ours, revoked, busy) =
            (on_host(&pair.client, &[1]), on_gpu(&pair.server, &[0]), on_gpu(&pair.server, &[0]));
        revoked.revoke();
        stall(true);
        pair.to_server.write(Rma::new(&ours, busy.handle(), 1), 0).unwrap();
        await_queued_copy();
        thread::scope(|scope| {
            let dropping = scope.spawn(|| drop(revoked));
            eventually("the region is dropped", || dropping.is_finished());
        });
        stall(false);
        assert_eq!(pair.client.sent(), (0, Ok(())));
    });
}

#[cfg(feature = "tokio")]
#[test]
fn a_server_that_takes_no_events_keeps_a_message_that_waits_for_its_copy() {
    on_stand_in(|link| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (endpoint, other) = (Endpoint::bind(link).unwrap(), Endpoint::bind(link).unwrap());
        let mut child = Process::spawn(link, |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            let (connection, ours) = (endpoint.reach(&Parent::hear()), on_host(&endpoint, b"last"));
            let theirs = RemoteHandle::from_bytes(&endpoint.received()).unwrap();
            connection.write(Rma::new(&ours, theirs, 4).message(b"done"), 0).unwrap();
            Parent::hear();
        });
        child.tell(endpoint.uri());
        let (mut inbox, written) = (runtime.block_on(endpoint.accept_async(0)).unwrap(), on_gpu(&endpoint, &[0; 4]));
        stall(true);
        inbox.connection().send(&written.handle().to_bytes(), 0).unwrap();
        eventually("the message has arrived", || inbox.connection().counters().unwrap().messages_received == 1);
        child.kill();
        eventually("the end is known", || endpoint.counters().unwrap().connections_closed == 1);
        other.connect(endpoint.uri(), b"", Attribute::ReliableOrdered, 0, None).unwrap();
        runtime.block_on(endpoint.next_request()).unwrap().reject();
        stall(false);
        assert_eq!(inbox.recv().unwrap().as_deref(), Some(&b"done"[..]));
    });
}

#[test]
fn a_writer_that_leaves_at_once_loses_nothing() {
    on_stand_in(|link| {
        let Pair { client, server, to_server, .. } = Pair::new(link);
        let (ours, theirs) = (on_gpu(&client, &pattern(1, MIB)), on_gpu(&server, &vec![0; MIB]));
        to_server.write(Rma::new(&ours, theirs.handle(), MIB).message(b"done"), 0).unwrap();
        drop(client);
        assert_eq!(server.received(), b"done");
        assert!(theirs.seen() == pattern(1, MIB));
        assert_eq!(server.disconnected(), DisconnectReason::Closed);
    });
}
