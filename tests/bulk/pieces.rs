//! Many pages or ranges as one operation.

use crate::support::*;
use crate::{assert_is, is_all, shuffled};

#[test]
fn scattered_pages_land_with_one_completion_and_one_message() {
    each_link(|link| {
        let pair = Pair::new(link);
        for ((local, remote), (count, len)) in
            Kind::pairs().flat_map(|kinds| [(3000, 1001), (150, 32 * KIB), (3, 5)].map(|shape| (kinds, shape)))
        {
            let (data, [from, to]) =
                (pattern(len as u64, count as usize * len), [1, 2].map(|seed| shuffled(count, seed)));
            let ours = Memory::holding(&pair.client, local, &data, Access::Local);
            let theirs = Memory::new(&pair.server, remote, data.len() + 3, Access::ReadWrite);
            pair.to_server
                .write(Rma::pages(&ours, theirs.handle(), len, &from, &to).remote_offset(3).message(b"done"), 7)
                .unwrap();
            assert_eq!(pair.server.received(), b"done");
            let landed = theirs.range(3, data.len());
            for (&from, &to) in from.iter().zip(&to) {
                assert!(landed[to as usize * len..][..len] == data[from as usize * len..][..len], "page {to}");
            }
            assert_eq!(pair.client.sent(), (7, Ok(())));
            let back = Memory::new(&pair.client, local, data.len(), Access::Local);
            pair.to_server
                .read(Rma::pages(&back, theirs.handle(), len, &from, &to).remote_offset(3), Completion::Blocking)
                .unwrap();
            assert!(back.contents() == data);
        }
        pair.assert_works();
    });
}

#[test]
fn the_two_sides_ranges_may_be_cut_differently() {
    each_link(|link| {
        let pair = Pair::new(link);
        for (local, remote) in Kind::pairs() {
            let ours = Memory::holding(&pair.client, local, b"abcdefgh", Access::Local);
            let theirs = Memory::holding(&pair.server, remote, b"........", Access::Write);
            let rma = Rma::ranges(&ours, theirs.handle(), &[5..8, 4..4, 0..2], &[7..8, 0..1, 1..2, 3..5]);
            pair.to_server.write(rma, Completion::Blocking).unwrap();
            assert_eq!(theirs.contents(), b"gh.ab..f");
            pair.to_server.write(Rma::ranges(&ours, theirs.handle(), &[], &[]), Completion::Blocking).unwrap();
        }
    });
}

#[test]
fn a_million_pieces_move_and_one_more_is_refused() {
    each_link(|link| {
        let (pair, count) = (Pair::new(link), Rma::MAX_PIECES as u32);
        let (forwards, mut backwards): (Vec<_>, Vec<_>) = ((0..count).collect(), (0..count).rev().collect());
        let data = pattern(1, count as usize);
        let (ours, theirs) =
            (pair.client.share(data.clone()).unwrap(), pair.server.adopt(vec![0; data.len()], Access::Write).unwrap());
        pair.to_server
            .write(Rma::pages(&ours, theirs.handle(), 1, &forwards, &backwards), Completion::Blocking)
            .unwrap();
        assert!(theirs.to_vec().unwrap().iter().rev().eq(&data));
        backwards.push(0);
        let refused = pair.to_server.write(Rma::pages(&ours, theirs.handle(), 1, &backwards, &backwards), 0);
        assert_names(&refused.unwrap_err(), "more than 1048576 pieces");
    });
}

#[test]
fn a_bad_piece_anywhere_fails_the_whole_before_any_memory_changes_and_is_named() {
    each_link(|link| {
        let (pair, good) = (Pair::new(link), shuffled(5000, 1));
        for (local, remote) in Kind::pairs() {
            let ours = Memory::holding(&pair.client, local, &[1; 50_000], Access::Local);
            let theirs = Memory::new(&pair.server, remote, 50_000, Access::ReadWrite);
            let refusal = |rma: Rma<'_>| {
                let error = pair.to_server.write(rma.message(b"no"), 0).unwrap_err();
                assert_eq!(pair.to_server.read(rma.message(b"no"), 0), Err(error.clone()));
                error
            };
            for (at, page) in [(0, 5000), (4999, u32::MAX)] {
                let mut bad = good.clone();
                bad[at] = page;
                for (from, to, whose) in [(&good, &bad, "the peer's"), (&bad, &good, "the local")] {
                    let error = refusal(Rma::pages(&ours, theirs.handle(), 10, from, to));
                    assert_is!(&error, Error::Piece { index, .. } if *index == at);
                    assert_names(&error, whose);
                    assert_names(&error, &format!("piece {at} is page {page},"));
                }
            }
            let backwards = [0..1, std::ops::Range { start: 9, end: 8 }];
            assert_names(&refusal(Rma::ranges(&ours, theirs.handle(), &backwards, &[])), "piece 1 (9..8) ends before");
            assert_names(
                &refusal(Rma::ranges(&ours, theirs.handle(), &[0..1, 2..3], &[])),
                "2 bytes, and the peer's 0",
            );
            assert_names(&refusal(Rma::pages(&ours, theirs.handle(), 10, &good, &good[1..])), "5000 local pages");
            assert_names(&refusal(Rma::pages(&ours, theirs.handle(), usize::MAX, &[2], &[2])), "piece 0");

            // A handle that claims a longer region gets past the call, and no further.
            let mut forged = theirs.handle().to_bytes();
            forged[18] += 1;
            let rma = Rma::pages(&ours, RemoteHandle::from_bytes(&forged).unwrap(), 10, &good, &good).message(b"no");
            assert_eq!(pair.to_server.write(rma, Completion::Blocking), Err(Error::Rma(RmaFault::Handle)));
            assert_eq!(pair.to_server.read(rma, Completion::Blocking), Err(Error::Rma(RmaFault::Handle)));
            assert!(is_all(&theirs.contents(), 0) && is_all(&ours.contents(), 1));
        }
        pair.assert_works();
    });
}
