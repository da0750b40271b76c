//! No timer blames a peer that is doing its part.

use std::thread;

use crate::support::*;

const SEND_TIMEOUT: Duration = ms(2000);

#[test]
fn a_transfer_carries_on_after_both_ends_were_stopped_past_the_send_timeout() {
    each_link(|link| {
        let echo = Echo::start(link);
        let mut sender = Process::spawn(link, |link| {
            let endpoint = Endpoint::builder().send_timeout(Some(SEND_TIMEOUT)).bind(link).unwrap();
            let remote = Remote::open(&endpoint, &Parent::hear(), 16 * MIB);
            let source = Memory::new(&endpoint, Kind::Registered, 16 * MIB, Access::Local);
            Parent::tell("connected");
            Parent::hear();
            remote.connection.write(Rma::new(&source, remote.handle(Kind::Registered), 16 * MIB), 0).unwrap();
            remote.connection.send(&message(1, KIB), 1).unwrap();
            endpoint.assert_quiet();
            Parent::tell("waiting");
            assert_eq!([endpoint.sent(), endpoint.sent()], [(0, Ok(())), (1, Ok(()))]);
            assert_eq!(number_of(&endpoint.received()), 1);
        });
        sender.tell(&echo.uri);
        sender.hear();
        echo.freeze();
        sender.tell("send");
        sender.hear();
        sender.freeze();
        thread::sleep(SEND_TIMEOUT + ms(200));
        sender.thaw();
        thread::sleep(ms(200));
        echo.thaw();
        sender.finish();
    });
}

#[test]
fn the_keepalive_is_quiet_while_a_peer_reads_a_region_over_a_slow_line() {
    each_link(|link| {
        // Shared memory has no line that could be slow.
        if transport(link) != Transport::Tcp {
            return;
        }
        let (owner, reader) = (Endpoint::bind(link).unwrap(), Endpoint::bind(link).unwrap());
        reader.ask(&Line::to(owner.uri(), 16.0, Duration::ZERO).uri);
        let (watched, connection) = (owner.admit(), reader.connected().unwrap());
        let data = pattern(1, size(6, 32) * MIB);
        let source = Memory::holding(&owner, Kind::Allocated, &data, Access::Read);
        let target = Memory::new(&reader, Kind::Allocated, data.len(), Access::Local);
        watched.set_keepalive(Some(ms(1000))).unwrap();
        connection.read(Rma::new(&target, source.handle(), data.len()), Completion::Blocking).unwrap();
        assert!(target.contents() == data);
        owner.assert_quiet();
    });
}
