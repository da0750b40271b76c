//! Regions of many buffers.

use crate::support::*;
use crate::{assert_is, is_all, shuffled};

const WAIT: Completion = Completion::Blocking;
const LENS: [usize; 7] = [5, 0, 300_001, 1, 4096, MIB + 3, 77];
const TOTAL: usize = 5 + 300_001 + 1 + 4096 + MIB + 3 + 77;

#[derive(Clone, Copy, Debug)]
enum Layout {
    Flat,
    Allocated,
    Adopted,
    /// Of both kinds, and joined in two steps.
    Mixed,
}

fn region(endpoint: &Endpoint, layout: Layout, access: Access) -> Region {
    let allocated = |len| endpoint.allocate(len, access).unwrap();
    let adopted = |len| endpoint.adopt(vec![0; len], access).unwrap();
    match layout {
        Layout::Flat => allocated(TOTAL),
        Layout::Allocated => endpoint.join(LENS.map(allocated)).unwrap(),
        Layout::Adopted => endpoint.join(LENS.map(adopted)).unwrap(),
        Layout::Mixed => {
            let front = endpoint.join(LENS[..3].iter().copied().map(allocated)).unwrap();
            endpoint.join([front].into_iter().chain(LENS[3..].iter().copied().map(adopted))).unwrap()
        }
    }
}

#[test]
fn ranges_pages_and_windows_cross_the_seams_at_either_end() {
    each_link(|link| {
        let (pair, layouts) = (Pair::new(link), [Layout::Flat, Layout::Allocated, Layout::Adopted, Layout::Mixed]);
        for (key, (here, there)) in (0..).zip(layouts.into_iter().flat_map(|here| layouts.map(|there| (here, there)))) {
            let [ours, back] = [(); 2].map(|()| region(&pair.client, here, Access::Local));
            let (theirs, data) = (region(&pair.server, there, Access::ReadWrite), pattern(key, TOTAL));
            ours.copy_in(0, &data).unwrap();
            pair.to_server.write(Rma::new(&ours, theirs.handle(), TOTAL - 3).remote_offset(3), WAIT).unwrap();
            assert!(theirs.to_vec().unwrap() == [&[0; 3], &data[..TOTAL - 3]].concat(), "{here:?} {there:?}");
            pair.to_server.read(Rma::new(&back, theirs.handle(), TOTAL - 3).remote_offset(3), WAIT).unwrap();
            assert!(back.to_vec().unwrap() == [&data[..TOTAL - 3], &[0; 3]].concat(), "{here:?} {there:?}");

            for page in [97, 33_000] {
                let count = (TOTAL / page) as u32;
                let (from, to, in_order) = (shuffled(count, 1), shuffled(count, 2), Vec::from_iter(0..count));
                let window = theirs.window_of_pages(&pair.to_client, Access::ReadWrite, page, &to).unwrap();
                let mut expected = theirs.to_vec().unwrap();
                for (&from, &to) in from.iter().zip(&to) {
                    expected[to as usize * page..][..page].copy_from_slice(&data[from as usize * page..][..page]);
                }
                pair.to_server.write(Rma::pages(&ours, window.handle(), page, &from, &in_order), WAIT).unwrap();
                assert!(theirs.to_vec().unwrap() == expected, "{here:?} {there:?} {page}");
                back.copy_in(0, &vec![0; TOTAL]).unwrap();
                pair.to_server.read(Rma::pages(&back, theirs.handle(), page, &from, &to), WAIT).unwrap();
                let len = count as usize * page;
                assert!(back.to_vec().unwrap()[..len] == data[..len], "{here:?} {there:?} {page}");
            }
        }
    });
}

#[test]
fn revoking_a_joined_region_makes_the_handles_of_its_parts_stale_too() {
    each_link(|link| {
        let pair = Pair::new(link);
        let source = Memory::holding(&pair.client, Kind::Allocated, &[1; 8], Access::Local);
        let parts = [(); 2].map(|()| pair.server.allocate(8, Access::Write).unwrap());
        let (of_part, joined) = (parts[1].handle(), pair.server.join(parts).unwrap());
        let write = |handle| pair.to_server.write(Rma::new(&source, handle, 8), WAIT);
        write(of_part).unwrap();
        assert_eq!(joined.to_vec().unwrap(), [[0; 8], [1; 8]].concat());
        joined.revoke();
        joined.copy_in(0, &[9; 16]).unwrap();
        assert_eq!([of_part, joined.handle()].map(write), [(); 2].map(|()| Err(Error::Rma(RmaFault::Handle))));
        assert!(is_all(&joined.to_vec().unwrap(), 9));
    });
}

#[test]
fn parts_that_do_not_go_together_are_refused_by_their_place() {
    let (endpoint, other) = (Endpoint::bind("sm://").unwrap(), Endpoint::bind("sm://").unwrap());
    let part = |endpoint: &Endpoint, access| endpoint.allocate(8, access).unwrap();
    let revoked = part(&endpoint, Access::Read);
    revoked.revoke();
    for (second, cause) in [
        (part(&other, Access::Read), "another endpoint"),
        (part(&endpoint, Access::Write), "access"),
        (revoked, "revoked"),
    ] {
        let error = endpoint.join([part(&endpoint, Access::Read), second]).unwrap_err();
        assert_is!(&error, Error::Piece { index: 1, .. });
        assert_names(&error, cause);
    }
    assert_names(&endpoint.join([]).unwrap_err(), "empty");
    let with_shared =
        endpoint.join([part(&endpoint, Access::Read), endpoint.share(&b"constant"[..]).unwrap()]).unwrap();
    assert_names(&with_shared.copy_in(0, &[1; 16]).unwrap_err(), "read-only");
}
