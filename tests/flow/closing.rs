//! Closing waits for a peer that takes data, and says so when it gives up.

use std::io::Read;
use std::thread;

use crate::assert_is;
use crate::common::*;
use crate::support::*;

/// Sends numbered messages of 1 MiB, and ends in the way that it is told.
fn sender(link: &str) {
    let endpoint = taking(MIB).max_queued_bytes(64 * MIB).bind(link).unwrap();
    let connection = endpoint.reach(&Parent::hear());
    Parent::tell("connected");
    let ending = Parent::hear();
    (0..20).for_each(|number| send_when_room(&endpoint, &connection, &message(number, MIB)));
    match ending.as_str() {
        "close" => Parent::tell(&format!("{:?}", endpoint.close())),
        "exit" => std::process::exit(0),
        _ => drop(endpoint),
    }
}

/// Starts a sender whose standard error goes to a pipe.
fn start_sender(link: &str, uri: &str) -> (Process, std::io::PipeReader) {
    let (errors, writer) = std::io::pipe().unwrap();
    let sender = Process::spawn_with(link, sender, |command| command.stderr(writer));
    sender.tell(uri);
    (sender, errors)
}

fn lines_of(mut errors: std::io::PipeReader) -> Vec<String> {
    let mut text = String::new();
    errors.read_to_string(&mut text).unwrap();
    text.lines().map(String::from).collect()
}

#[test]
fn all_that_was_sent_before_an_exit_or_a_drop_reaches_a_slow_reader() {
    each_link(|link| {
        for ending in ["exit", "drop"] {
            // With room for few, most are still with the sender when it ends.
            let endpoint = taking(MIB).max_receive_bytes(2 * MIB).bind(link).unwrap();
            let (mut sender, errors) = start_sender(link, endpoint.uri());
            endpoint.admit();
            sender.hear();
            sender.tell(ending);
            for number in 0..20 {
                thread::sleep(ms(size(150, 300)));
                assert_eq!(number_of(&endpoint.received()), number);
            }
            assert_eq!(endpoint.disconnected(), DisconnectReason::Closed);
            sender.finish();
            assert_eq!(lines_of(errors), [""; 0]);
        }
    });
}

#[test]
fn what_a_frozen_reader_never_got_is_an_error_of_close_or_one_line_at_a_drop_or_exit() {
    each_link(|link| {
        let reader = Echo::from(Process::spawn(link, |link| serve(&taking(MIB).bind(link).unwrap())));
        let mut senders = ["close", "drop", "exit"].map(|ending| (ending, start_sender(link, &reader.uri)));
        senders.iter_mut().for_each(|(_, (sender, _))| _ = sender.hear());
        reader.freeze();
        let start = Instant::now();
        senders.iter().for_each(|(ending, (sender, _))| sender.tell(ending));
        for (ending, (mut sender, errors)) in senders {
            if ending == "close" {
                assert_eq!(sender.hear(), "Err(Undelivered { operations: 20 })");
            }
            sender.finish();
            let lines = lines_of(errors);
            assert_eq!(lines.len(), usize::from(ending != "close"), "{lines:?}");
            assert!(lines.iter().all(|line| line.starts_with("fabricci: ") && line.contains(" 20 ")), "{lines:?}");
        }
        assert_on_time(start, ms(2000));
    });
}

#[test]
fn close_succeeds_once_all_has_arrived() {
    each_link(|link| {
        for (count, len) in [(1, 12), (3, 12), (100, 10_000)] {
            let Pair { client, server, to_server, .. } = Pair::new(link);
            (0..count).for_each(|number| to_server.send_silent(&message(number, len), number).unwrap());
            assert_eq!(client.close(), Ok(()));
            (0..count).for_each(|number| assert_eq!(number_of(&server.received()), number));
            assert_eq!(to_server.send(b"", 0), Err(Error::Closed));
        }
    });
}

#[test]
fn close_tells_of_what_an_earlier_disconnect_gave_up_on() {
    each_link(|link| {
        let pair = Pair::with(link, taking(MIB).linger(QUIET), taking(MIB), Attribute::ReliableOrdered);
        pair.to_client.pause();
        (0..3).for_each(|number| pair.to_server.send_silent(&message(number, MIB), number).unwrap());
        pair.to_server.disconnect();
        eventually("it gives up", || pair.client.counters().unwrap().connections_cut_short == 1);
        assert_is!(pair.client.close(), Err(Error::Undelivered { operations: 3, .. }));
    });
}

#[test]
fn close_tells_of_what_a_reader_that_closes_meanwhile_never_got() {
    each_link(|link| {
        let Pair { client, server, to_server, to_client } =
            Pair::with(link, taking(MIB), taking(MIB), Attribute::ReliableOrdered);
        to_client.pause();
        (0..3).for_each(|number| to_server.send_silent(&message(number, MIB), number).unwrap());
        let closing = thread::spawn(|| client.close());
        thread::sleep(QUIET);
        drop(server);
        assert_is!(closing.join().unwrap(), Err(Error::Undelivered { operations: 3, .. }));
    });
}

#[test]
fn close_tells_of_short_messages_that_a_reader_died_without() {
    on_tcp(|link| {
        let (mut reader, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let connection = endpoint.reach(&reader.uri);
        reader.freeze();
        (0..3).for_each(|number| connection.send_silent(b"short", number).unwrap());
        let closing = thread::spawn(|| endpoint.close());
        thread::sleep(QUIET);
        reader.kill();
        assert_is!(closing.join().unwrap(), Err(Error::Undelivered { operations: 3, .. }));
    });
}

#[cfg(feature = "tokio")]
#[test]
fn close_async_lets_the_reader_run_on_the_same_thread() {
    each_link(|link| {
        let server = taking(MIB).max_receive_bytes(MIB);
        let Pair { client, server: _server, to_server, to_client } =
            Pair::with(link, taking(MIB), server, Attribute::ReliableOrdered);
        (0..10).for_each(|number| to_server.send_silent(&message(number, MIB), number).unwrap());
        let mut inbox = to_client.inbox().unwrap();
        let read = async {
            for number in 0..10 {
                assert_eq!(number_of(&inbox.recv_async().await.unwrap().unwrap()), number);
            }
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        assert_eq!(runtime.block_on(async { tokio::join!(client.close_async(), read) }).0, Ok(()));
    });
}
