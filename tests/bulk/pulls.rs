//! Bulk data on shared memory, which its receiver copies from where it lies.
//!
//! The link may choose the ring for any frame, so a test that needs a pull repeats until it has seen one.

use std::os::unix::process::CommandExt;

use fabricci::{Bytes, RmaMethod, Work};

use crate::support::*;
use crate::{assert_is, is_all, shuffled, taking};

const WAIT: Completion = Completion::Blocking;
const LEN: usize = 768 * KIB;
/// A transfer of this length is all handed to the link at once, whichever way it goes.
const SHORT: usize = 200 * KIB;

/// Writes until that takes one copy, which it does once the peer has found that it can pull.
fn warm_up(connection: &Connection, source: &Region, handle: RemoteHandle) {
    eventually("a write is pulled", || {
        connection.write(Rma::new(source, handle, LEN), WAIT).unwrap();
        connection.rma_method() == Some(RmaMethod::Copy)
    });
}

/// Lets its parent write a registered region, and tells what it receives and what the region holds then.
fn receiver(_: &str) {
    let endpoint = taking(LEN).progress(Progress::Manual).bind("sm://").unwrap();
    let (connection, region) = (endpoint.reach(&Parent::hear()), endpoint.adopt(vec![0; LEN], Access::Write).unwrap());
    connection.send_silent(&region.handle().to_bytes(), 0).unwrap();
    loop {
        match endpoint.event() {
            OwnedEvent::Recv { data, .. } if *data == *b"refuse" => system::refuse(&[libc::SYS_process_vm_readv]),
            OwnedEvent::Recv { data, .. } if *data == *b"written" => {
                Parent::tell(&format!("region {}", number_of(&region.to_vec().unwrap()[..SHORT])));
            }
            OwnedEvent::Recv { data, .. } => Parent::tell(&format!("message {}", number_of(&data))),
            other => return Parent::tell(&format!("{other:?}")),
        }
    }
}

/// A receiver in another process that pulls from both kinds of memory, and whose credit covers a message of `LEN` bytes.
fn with_receiver() -> (Endpoint, Process, Connection, RemoteHandle) {
    let (endpoint, mut child) = (taking(LEN).bind("sm://").unwrap(), Process::spawn("", receiver));
    child.tell(endpoint.uri());
    let (connection, handle) = (endpoint.admit(), RemoteHandle::from_bytes(&endpoint.received()).unwrap());
    for kind in [Kind::Registered, Kind::Allocated] {
        warm_up(&connection, &Memory::new(&endpoint, kind, LEN, Access::Local), handle);
    }
    for _ in 0..4 {
        connection.send_blocking(&message(0, LEN)).unwrap();
        assert_eq!(child.hear(), "message 0");
    }
    (endpoint, child, connection, handle)
}

#[test]
fn scattered_pages_and_windows_of_either_kind_of_memory_take_one_copy() {
    const PAGE: usize = 8 * KIB;
    let (pair, pages) = (Pair::new("sm://"), shuffled((LEN / PAGE) as u32, 1));
    for (key, (here, there)) in (0..).zip(Kind::pairs()) {
        let ours = Memory::holding(&pair.client, here, &pattern(key, LEN), Access::Local);
        let (pool, back) =
            (Memory::new(&pair.server, there, LEN, Access::Local), Memory::new(&pair.client, here, LEN, Access::Local));
        let window = pool.window_of_pages(&pair.to_client, Access::ReadWrite, PAGE, &pages).unwrap();
        eventually("both are pulled", || {
            pair.to_server.write(Rma::pages(&ours, window.handle(), PAGE, &pages, &pages), WAIT).unwrap();
            let written_by = pair.to_server.rma_method();
            back.copy_in(0, &vec![0; LEN]).unwrap();
            pair.to_server.read(Rma::pages(&back, window.handle(), PAGE, &pages, &pages), WAIT).unwrap();
            assert!(back.contents() == pattern(key, LEN), "{here:?} {there:?}");
            [written_by, pair.to_server.rma_method()] == [Some(RmaMethod::Copy); 2]
        });
    }
}

#[test]
fn a_source_is_taken_back_from_a_frozen_receiver_at_once_and_the_bytes_that_were_sent_arrive() {
    let (endpoint, mut child, connection, handle) = with_receiver();
    let mut number = 0;
    for kind in Kind::BOTH {
        eventually("a write is to be pulled", || {
            number += 1;
            let source = Memory::holding(&endpoint, kind, &message(number, SHORT), Access::Local);
            child.freeze();
            connection.write(Rma::new(&source, handle, SHORT).message(b"written"), 1).unwrap();
            source.revoke();
            if kind == Kind::Allocated {
                source.copy_in(0, &vec![9; SHORT]).unwrap();
            }
            let mut reused = source.deregister();
            reused.fill(9);
            child.thaw();
            assert_eq!((child.hear(), endpoint.sent()), (format!("region {number}"), (1, Ok(()))));
            connection.rma_method() == Some(RmaMethod::Copy)
        });
    }
    for number in 1..12 {
        let data = Bytes::from(message(number, LEN));
        child.freeze();
        let operation = connection.start(Work::SendBytes(&data), None, None).unwrap();
        assert!(!operation.buffer_readiness().is_ready());
        operation.recall();
        assert!(operation.buffer_readiness().is_ready());
        let mut reused = data.try_into_mut().unwrap();
        reused.fill(9);
        child.thaw();
        assert_eq!(child.hear(), format!("message {number}"));
    }
}

#[test]
fn closing_does_not_wait_for_a_frozen_receiver_and_its_messages_still_arrive() {
    eventually("a message is to be pulled", || {
        let (endpoint, mut child, connection, _) = with_receiver();
        let data = Bytes::from(message(1, SHORT));
        child.freeze();
        connection.send_bytes(data.clone(), Completion::Silent(0)).unwrap();
        let is_to_be_pulled = !data.is_unique();
        endpoint.close().unwrap();
        let mut reused = data.try_into_mut().unwrap();
        reused.fill(9);
        child.thaw();
        assert_eq!(child.hear(), "message 1");
        assert!(child.hear().contains("Closed"));
        is_to_be_pulled
    });
}

#[test]
fn transfers_go_on_through_the_ring_when_the_kernel_begins_to_refuse_pulls() {
    let (endpoint, mut child, connection, handle) = with_receiver();
    connection.send_blocking(b"refuse").unwrap();
    // This is enough for the link to have tried a pull.
    for number in 1..12 {
        let source = Memory::holding(&endpoint, Kind::Registered, &message(number, SHORT), Access::Local);
        connection.send_silent(&message(number, LEN), 0).unwrap();
        connection.write(Rma::new(&source, handle, SHORT).message(b"written"), WAIT).unwrap();
        assert_eq!([child.hear(), child.hear()], [format!("message {number}"), format!("region {number}")]);
    }
    assert_eq!(connection.rma_method(), Some(RmaMethod::Frames));
}

#[test]
fn a_message_whose_sender_was_killed_or_replaced_before_the_pull_is_never_delivered() {
    let was_to_be_pulled = |replaces_itself: bool| {
        let mut sender = Process::spawn("", |_| {
            let endpoint = taking(LEN).bind("sm://").unwrap();
            let connection = endpoint.reach(&Parent::hear());
            let handle = RemoteHandle::from_bytes(&endpoint.received()).unwrap();
            warm_up(&connection, &endpoint.adopt(vec![1; LEN], Access::Local).unwrap(), handle);
            connection.send_blocking(b"warm").unwrap();
            Parent::hear();
            let data = Bytes::from(message(1, SHORT));
            connection.send_bytes(data.clone(), 0).unwrap();
            Parent::tell(if data.is_unique() { "copied" } else { "kept" });
            Parent::hear();
            panic!("{}", std::process::Command::new("sleep").arg("60").exec());
        });
        let endpoint = taking(LEN).progress(Progress::Manual).bind("sm://").unwrap();
        sender.tell(endpoint.uri());
        let (connection, region) = (endpoint.admit(), endpoint.adopt(vec![0; LEN], Access::Write).unwrap());
        connection.send_silent(&region.handle().to_bytes(), 0).unwrap();
        assert_eq!(endpoint.received(), b"warm");
        endpoint.assert_quiet();
        sender.tell("send");
        if sender.hear() == "copied" {
            return false;
        }
        if replaces_itself {
            sender.tell("exec");
            let name = format!("/proc/{}/comm", sender.id());
            eventually("it has become another program", || std::fs::read_to_string(&name).unwrap() == "sleep\n");
        } else {
            sender.kill();
        }
        assert_is!(endpoint.event(), OwnedEvent::Disconnected { reason: DisconnectReason::Lost, .. });
        true
    };
    for replaces_itself in [false, true] {
        eventually("a message is to be pulled", || was_to_be_pulled(replaces_itself));
    }
}

#[test]
fn a_reader_that_is_frozen_at_any_moment_of_a_pull_never_ends_with_what_is_stored_after_the_revocation() {
    let mut reader = Process::spawn("", |_| {
        let endpoint = Endpoint::bind("sm://").unwrap();
        let (connection, ours) = (endpoint.reach(&Parent::hear()), endpoint.allocate(LEN, Access::Local).unwrap());
        while let OwnedEvent::Recv { data: handle, .. } = endpoint.event() {
            let rma = Rma::new(&ours, RemoteHandle::from_bytes(&handle).unwrap(), LEN);
            eventually("a read is pulled", || {
                connection.read(rma, WAIT).unwrap();
                connection.rma_method() == Some(RmaMethod::Copy)
            });
            Parent::tell("reading");
            while connection.read(rma, WAIT).is_ok() {}
            Parent::tell(&format!("{}", is_all(&ours.to_vec().unwrap(), 1)));
        }
    });
    let (endpoint, mut random) = (Endpoint::bind("sm://").unwrap(), Random::new(1));
    reader.tell(endpoint.uri());
    let connection = endpoint.admit();
    for kind in Kind::BOTH.repeat(20) {
        let pool = Memory::holding(&endpoint, kind, &vec![1; LEN], Access::Local);
        let window = pool.window(&connection, Access::Read, [LEN / 2..LEN, 0..LEN / 2]).unwrap();
        connection.send_silent(&window.handle().to_bytes(), 0).unwrap();
        assert_eq!(reader.hear(), "reading");
        std::thread::sleep(Duration::from_micros(3000 + random.below(1000) as u64));
        reader.freeze();
        window.revoke();
        pool.copy_in(0, &vec![9; LEN]).unwrap();
        reader.thaw();
        assert_eq!(reader.hear(), "true", "{kind:?}");
    }
}
