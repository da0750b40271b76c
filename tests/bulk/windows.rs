//! Windows, with a live peer.

use crate::assert_is;
use crate::support::*;

const STALE: Result<(), Error> = Err(Error::Rma(RmaFault::Handle));

#[test]
fn a_peer_sees_a_window_s_ranges_end_to_end_and_nothing_else() {
    each_link(|link| {
        let pair = Pair::new(link);
        for ((local, remote), unit) in Kind::pairs().flat_map(|kinds| [(kinds, 1), (kinds, 100_000)]) {
            let (pool, data) = (Memory::new(&pair.server, remote, 10 * unit, Access::Local), pattern(1, 5 * unit));
            let window = pool.window(&pair.to_client, Access::ReadWrite, [7 * unit..9 * unit, unit..4 * unit]).unwrap();
            write_and_read_back(&pair.client, &pair.to_server, local, window.handle(), 1);
            let zeros = |count| vec![0; count * unit];
            assert!(
                pool.contents() == [&zeros(1), &data[2 * unit..], &zeros(3), &data[..2 * unit], &zeros(1)].concat()
            );

            let ours = Memory::new(&pair.client, local, 5 * unit, Access::Local);
            pair.to_server
                .read(Rma::pages(&ours, window.handle(), unit, &[0, 1], &[4, 1]), Completion::Blocking)
                .unwrap();
            assert!(ours.range(0, 2 * unit) == [&data[4 * unit..], &data[unit..2 * unit]].concat());
            let past_the_end = Rma::new(&ours, window.handle(), 5 * unit).remote_offset(1);
            assert_eq!(pair.to_server.write(past_the_end, Completion::Blocking), Err(Error::Rma(RmaFault::Range)));
        }
    });
}

#[test]
fn a_window_has_its_own_rights_and_serves_one_connection() {
    each_link(|link| {
        let pair = Pair::new(link);
        let (other, _) = pair.client.pair_with(&pair.server);
        let (pool, ours) =
            (pair.server.allocate(9, Access::ReadWrite).unwrap(), pair.client.allocate(9, Access::Local).unwrap());
        let window = pool.window(&pair.to_client, Access::Read, [0..2, 4..6]).unwrap();
        let rma = Rma::new(&ours, window.handle(), 4);
        assert_eq!(pair.to_server.write(rma, Completion::Blocking), Err(Error::Rma(RmaFault::Access)));
        assert_eq!(other.read(rma, Completion::Blocking), STALE);
        pair.to_server.read(rma, Completion::Blocking).unwrap();

        assert_is!(pool.window(&pair.to_client, Access::Read, [0..2, 4..10]), Err(Error::Piece { index: 1, .. }));
        assert_names(&pool.window(&other, Access::Read, []).unwrap_err(), "another endpoint");
        pair.to_client.disconnect();
        assert_is!(pool.window(&pair.to_client, Access::Read, []), Err(Error::Disconnected));
    });
}

#[test]
fn a_window_ends_alone_when_revoked_or_dropped_and_with_its_region() {
    each_link(|link| {
        let pair = Pair::new(link);
        let (pool, ours) =
            (pair.server.allocate(9, Access::Write).unwrap(), pair.client.allocate(9, Access::Local).unwrap());
        let write = |handle| pair.to_server.write(Rma::new(&ours, handle, 2), Completion::Blocking);
        let [revoked, dropped, kept] =
            [(); 3].map(|()| pool.window(&pair.to_client, Access::Write, [0..1, 2..3]).unwrap());
        let handles = [revoked.handle(), dropped.handle(), kept.handle(), pool.handle()];
        revoked.revoke();
        drop(dropped);
        assert_eq!(handles.map(write), [STALE, STALE, Ok(()), Ok(())]);
        drop(pool);
        assert_eq!(handles.map(write), [STALE; 4]);
        // These take the places that the others had.
        let later = [(); 4].map(|()| pair.server.allocate(9, Access::Write).unwrap());
        drop(kept);
        later.iter().for_each(|region| write(region.handle()).unwrap());
    });
}
