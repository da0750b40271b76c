//! Regions that are revoked, and kept.

use crate::support::*;
use crate::{assert_is, is_all};

#[test]
fn writes_from_an_allocated_region_before_and_after_its_revocation_both_arrive() {
    each_link(|link| {
        let by_hand = || Endpoint::builder().progress(Progress::Manual);
        let pair = Pair::with(link, by_hand(), by_hand(), Attribute::ReliableOrdered);
        let source = Memory::holding(&pair.client, Kind::Allocated, &[7; KIB], Access::Local);
        let target = Memory::new(&pair.server, Kind::Registered, 2 * KIB, Access::Write);
        let write = |at| pair.to_server.write(Rma::new(&source, target.handle(), KIB).remote_offset(at), at).unwrap();
        write(0);
        source.revoke();
        write(KIB as u64);
        let mut outcomes = Vec::new();
        eventually("both writes have ended", || {
            assert_is!(pair.server.get_event(), None);
            if let Some(OwnedEvent::Send { result, .. }) = pair.client.get_event() {
                outcomes.push(result);
            }
            outcomes.len() == 2
        });
        assert_eq!(outcomes, [Ok(()), Ok(())]);
        assert!(is_all(&target.contents(), 7));
    });
}

#[test]
fn a_revoked_region_opens_no_window() {
    each_link(|link| {
        let pair = Pair::new(link);
        for kind in Kind::BOTH {
            let pool = Memory::new(&pair.server, kind, KIB, Access::Write);
            pool.revoke();
            // This takes the place that the other had.
            let _later = pair.server.allocate(KIB, Access::Write).unwrap();
            assert!(pool.window(&pair.to_client, Access::Write, [0..2, 4..6]).is_err(), "{kind:?}");
        }
    });
}

#[test]
fn no_write_of_a_peer_that_was_frozen_in_mid_copy_lands_in_an_allocated_region_after_its_revocation() {
    const LEN: usize = 4 * MIB;
    each_link(|link| {
        let mut writer = Process::spawn(link, |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            let source = Memory::holding(&endpoint, Kind::Allocated, &vec![1; LEN], Access::Local);
            loop {
                let connection = endpoint.reach(&Parent::hear());
                let rma = Rma::new(&source, RemoteHandle::from_bytes(&endpoint.received()).unwrap(), LEN);
                connection.write(rma, Completion::Blocking).unwrap();
                Parent::tell("writing");
                while connection.write(rma, Completion::Blocking).is_ok() {}
                connection.disconnect();
                Parent::tell("refused");
            }
        });
        for _ in 0..10 {
            let endpoint = Endpoint::bind(link).unwrap();
            writer.tell(endpoint.uri());
            let (connection, pool) = (endpoint.admit(), endpoint.allocate(LEN, Access::Write).unwrap());
            connection.send_silent(&pool.handle().to_bytes(), 0).unwrap();
            assert_eq!(writer.hear(), "writing");
            std::thread::sleep(ms(3));
            writer.freeze();
            pool.revoke();
            assert!(is_all(&pool.to_vec().unwrap(), 1), "the region lost its bytes");
            pool.copy_in(0, &vec![9; LEN]).unwrap();
            writer.thaw();
            assert_eq!(writer.hear(), "refused");
            assert!(is_all(&pool.to_vec().unwrap(), 9), "a write landed after the revocation");
        }
    });
}

#[test]
fn an_allocated_region_that_is_revoked_under_a_frozen_writer_still_sends_its_own_bytes() {
    const LEN: usize = MIB;
    let mut writer = Process::spawn("", |_| {
        let endpoint = Endpoint::bind("sm://").unwrap();
        let (connection, ours) = (endpoint.reach(&Parent::hear()), endpoint.allocate(LEN, Access::Local).unwrap());
        while let OwnedEvent::Recv { data: handle, .. } = endpoint.event() {
            let rma = Rma::new(&ours, RemoteHandle::from_bytes(&handle).unwrap(), LEN);
            connection.write(rma, Completion::Blocking).unwrap();
            Parent::tell("writing");
            while connection.write(rma, Completion::Blocking).is_ok() {}
        }
    });
    let pair = Pair::new("sm://");
    writer.tell(pair.client.uri());
    let (connection, target) = (pair.client.admit(), pair.server.adopt(vec![7; LEN], Access::Write).unwrap());
    let warm = pair.client.allocate(LEN, Access::Local).unwrap();
    for _ in 0..20 {
        pair.to_server.write(Rma::new(&warm, target.handle(), LEN), Completion::Blocking).unwrap();
        let region = pair.client.allocate(LEN, Access::Write).unwrap();
        connection.send_silent(&region.handle().to_bytes(), 0).unwrap();
        assert_eq!(writer.hear(), "writing");
        std::thread::sleep(ms(3));
        writer.freeze();
        region.revoke();
        region.copy_in(0, &vec![9; LEN]).unwrap();
        pair.to_server.write(Rma::new(&region, target.handle(), LEN), Completion::Blocking).unwrap();
        assert!(is_all(&target.to_vec().unwrap(), 9));
        writer.thaw();
    }
}

#[test]
fn a_stalled_reader_sees_nothing_stored_after_a_revocation_although_the_owner_still_uses_the_region() {
    const LEN: usize = 48 * MIB;
    each_link(|link| {
        let by_hand = Endpoint::builder().progress(Progress::Manual);
        let pair = Pair::with(link, by_hand, Endpoint::builder(), Attribute::ReliableOrdered);
        let pool = Memory::holding(&pair.server, Kind::Allocated, &vec![1; LEN], Access::Local);
        let window = pool.window(&pair.to_client, Access::Read, [LEN / 2..LEN, 0..LEN / 2]).unwrap();
        let [target, small] = [LEN, 8].map(|len| Memory::new(&pair.client, Kind::Registered, len, Access::Write));
        pair.to_server.read(Rma::new(&target, window.handle(), LEN), 1).unwrap();
        eventually("the answer begins", || pair.client.get_event().is_none() && target.range(0, 1) == [1]);
        pair.server.assert_quiet();
        pair.to_client.write(Rma::new(&pool, small.handle(), 8), 2).unwrap();
        pool.revoke();
        pool.copy_in(8, &vec![9; LEN - 8]).unwrap();
        assert_eq!(pair.client.sent(), (1, Err(Error::Rma(RmaFault::Handle))));
        assert!(!target.contents().contains(&9));
    });
}
