//! Point 3: success means arrival.

use crate::support::*;

#[test]
fn nothing_succeeds_while_the_peer_is_frozen() {
    each_link(|link| {
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let remote = Remote::open(&endpoint, &echo.uri, 64);
        let ours = endpoint.allocate(64, Access::Local).unwrap();
        echo.freeze();
        remote.connection.send(b"held", 1).unwrap();
        remote.connection.write(Rma::new(&ours, remote.handle(Kind::Registered), 64), 2).unwrap();
        endpoint.assert_quiet();
        echo.thaw();
        assert_eq!(endpoint.sent(), (1, Ok(())));
    });
}

#[test]
fn a_message_that_succeeded_is_delivered_though_its_sender_is_killed() {
    each_link(|link| {
        let server = Endpoint::bind(link).unwrap();
        let mut sender = Process::spawn(link, |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            let connection = endpoint.reach(&Parent::hear());
            (0..200).for_each(|number| connection.send(&message(number, 10_000), number).unwrap());
            (0..200).for_each(|number| assert_eq!(endpoint.sent(), (number, Ok(()))));
            Parent::tell("all succeeded");
            Parent::hear();
        });
        sender.tell(server.uri());
        server.admit();
        sender.hear();
        sender.kill();
        (0..200).for_each(|number| assert_eq!(number_of(&server.received()), number));
    });
}

#[test]
fn the_bytes_of_a_successful_write_are_in_the_other_process() {
    each_link(|link| {
        let mut owner = Process::spawn(link, |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            Parent::tell(endpoint.uri());
            let connection = endpoint.admit();
            for key in 0..4 {
                let region = Memory::new(&endpoint, Kind::BOTH[key % 2], 2 * MIB, Access::Write);
                connection.send_blocking(&region.handle().to_bytes()).unwrap();
                let expected = pattern(key as u64, 2 * MIB);
                Parent::hear();
                assert!(region.contents() == expected);
            }
        });
        let endpoint = Endpoint::bind(link).unwrap();
        let connection = endpoint.reach(&owner.hear());
        for (key, (local, _)) in (0..).zip(Kind::pairs()) {
            let handle = RemoteHandle::from_bytes(&endpoint.received()).unwrap();
            let ours = Memory::holding(&endpoint, local, &pattern(key, 2 * MIB), Access::Local);
            connection.write(Rma::new(&ours, handle, 2 * MIB), Completion::Blocking).unwrap();
            owner.tell("look");
        }
        owner.finish();
    });
}
