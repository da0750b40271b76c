//! Every form of RMA, with a GPU at either end or both.

use Home::*;

use crate::driver::{Buffer, on_any_gpu, on_stand_in};
use crate::*;

const ENDS: [(Home, Home); 5] = [(Gpu, Gpu), (Gpu, Allocated), (Gpu, Adopted), (Allocated, Gpu), (Adopted, Gpu)];
const WAIT: Completion = Completion::Blocking;

#[test]
fn a_range_of_any_length_is_written_and_read() {
    on_any_gpu(|link| {
        let pair = Pair::new(link);
        for (key, (here, there)) in (0..).zip(ENDS) {
            let long = if here == there { 19 * MIB + 5 } else { MIB + 1 };
            for len in [0, 1, 4099, 32 * KIB + 1, 512 * KIB, long] {
                let (bytes, blank) = (pattern(key + len as u64, len + 9), vec![7; len + 9]);
                let (ours, theirs) =
                    (Subject::new(&pair.client, here, &bytes), Subject::new(&pair.server, there, &blank));
                let rma = Rma::new(&ours, theirs.handle(), len).local_offset(3).remote_offset(5);
                pair.to_server.write(rma, WAIT).unwrap();
                assert!(theirs.seen() == [&[7; 5], &bytes[3..3 + len], &[7; 4]].concat(), "{here:?} {there:?} {len}");

                let back = Subject::new(&pair.client, here, &blank);
                pair.to_server
                    .read(Rma::new(&back, theirs.handle(), len).local_offset(1).remote_offset(5), WAIT)
                    .unwrap();
                assert!(back.seen() == [&[7], &bytes[3..3 + len], &[7; 8]].concat(), "{here:?} {there:?} {len}");
            }
        }
        pair.assert_works();
    });
}

#[test]
fn pages_are_in_place_when_their_message_or_their_completion_comes() {
    on_any_gpu(|link| {
        let pair = Pair::new(link);
        for (key, (here, there)) in (0..).zip(ENDS) {
            for (page, count) in [(PAGE, 128), (24, 4096)] {
                let (bytes, from, to) = (pattern(key, page * count as usize), scattered(count, 3), scattered(count, 5));
                let mut expected = vec![0; bytes.len()];
                let (ours, theirs) =
                    (Subject::new(&pair.client, here, &bytes), Subject::new(&pair.server, there, &expected));
                let back = Subject::new(&pair.client, here, &expected);
                for (&from, &to) in from.iter().zip(&to) {
                    expected[to as usize * page..][..page].copy_from_slice(&bytes[from as usize * page..][..page]);
                }
                pair.to_server.write(Rma::pages(&ours, theirs.handle(), page, &from, &to).message(b"in"), 1).unwrap();
                assert_eq!(pair.server.received(), b"in");
                assert!(theirs.seen() == expected, "{here:?} {there:?} {page}");
                assert_eq!(pair.client.sent(), (1, Ok(())));

                pair.to_server.read(Rma::pages(&back, theirs.handle(), page, &from, &to).message(b"out"), 2).unwrap();
                assert_eq!(pair.server.received(), b"out");
                assert!(back.seen() == bytes, "{here:?} {there:?} {page}");
                assert_eq!(pair.client.sent(), (2, Ok(())));
            }
        }
    });
}

#[test]
fn a_window_on_a_gpu_is_written_and_read_through_ranges_that_are_cut_differently() {
    on_any_gpu(|link| {
        let (pair, len) = (Pair::new(link), MIB + 100);
        let pool = Buffer::holding(&vec![0; 2 * MIB]).register(&pair.server, Access::Local);
        let window = pool.window(&pair.to_client, Access::ReadWrite, [MIB..2 * MIB, 7..107]).unwrap();
        let (bytes, halves) = (pattern(1, len), [0..11, 11..len]);
        let (ours, back) = (on_gpu(&pair.client, &bytes), on_gpu(&pair.client, &vec![0; len]));
        let theirs = [50..len as u64, 0..50];
        pair.to_server.write(Rma::ranges(&ours, window.handle(), &halves, &theirs), WAIT).unwrap();
        let seen = pool.seen();
        assert!([&seen[MIB + 50..], &seen[7..107], &seen[MIB..MIB + 50]].concat() == bytes);
        assert!(seen[..7] == [0; 7] && seen[107..MIB] == vec![0; MIB - 107]);
        pair.to_server.read(Rma::ranges(&back, window.handle(), &halves, &theirs), WAIT).unwrap();
        assert!(back.seen() == bytes);

        let beyond = Rma::new(&ours, window.handle(), 2).remote_offset(len as u64 - 1);
        assert_eq!(pair.to_server.write(beyond, WAIT), Err(Error::Rma(RmaFault::Range)));
        assert_eq!(pair.to_server.write(Rma::new(&ours, pool.handle(), 1), WAIT), Err(Error::Rma(RmaFault::Access)));
        let stale = window.handle();
        window.revoke();
        assert_eq!(pair.to_server.read(Rma::new(&back, stale, len), WAIT), Err(Error::Rma(RmaFault::Handle)));
        assert!(pool.seen() == seen);
    });
}

#[test]
fn a_random_mix_that_nobody_waits_for_takes_effect_and_completes_in_order() {
    const LEN: usize = 700 * KIB;
    on_any_gpu(|link| {
        let (pair, mut random) = (Pair::new(link), Random::new(1));
        let mut model = [1, 2, 3, 4].map(|key| pattern(key, LEN));
        let ours = [on_gpu(&pair.client, &model[0]), on_host(&pair.client, &model[1])];
        let theirs = [on_gpu(&pair.server, &model[2]), on_host(&pair.server, &model[3])];
        let mut messages = Vec::new();
        for number in 0..400u64 {
            let (here, there, len) = (random.below(4) / 3, random.below(4) / 3, random.length(LEN));
            let (local, remote, note) =
                (random.below(LEN - len + 1), random.below(LEN - len + 1), number.to_le_bytes());
            let rma =
                Rma::new(&ours[here], theirs[there].handle(), len).local_offset(local).remote_offset(remote as u64);
            let rma = if random.below(8) == 0 { rma.fence() } else { rma };
            let (has_message, choice) = (random.below(3) == 0, random.below(8));
            let rma = if has_message { rma.message(&note) } else { rma };
            let [near, far] = model.get_disjoint_mut([here, 2 + there]).unwrap();
            let (near, far) = (&mut near[local..][..len], &mut far[remote..][..len]);
            match choice {
                0 => pair.to_server.send(&note, number).unwrap(),
                _ if number / 10 % 2 == 0 => (pair.to_server.write(rma, number).unwrap(), far.copy_from_slice(near)).0,
                _ => (pair.to_server.read(rma, number).unwrap(), near.copy_from_slice(far)).0,
            }
            messages.extend((has_message || choice == 0).then_some(note));
        }
        (0..400).for_each(|number| assert_eq!(pair.client.sent(), (number, Ok(()))));
        assert!(ours.iter().chain(&theirs).map(Subject::seen).eq(model));
        messages.iter().for_each(|note| assert_eq!(pair.server.received(), note));
        pair.assert_works();
    });
}

#[test]
fn of_pages_that_go_to_one_place_the_last_stays() {
    on_any_gpu(|link| {
        let (pair, bytes) = (Pair::new(link), pattern(1, 300));
        let (ours, theirs) = (on_host(&pair.client, &bytes), on_gpu(&pair.server, &[0; 300]));
        pair.to_server.write(Rma::pages(&ours, theirs.handle(), 100, &[0, 1, 2], &[0, 2, 0]), WAIT).unwrap();
        assert_eq!(theirs.seen(), [&bytes[200..], &[0; 100], &bytes[100..200]].concat());
    });
}

#[test]
fn writes_that_alternate_between_two_gpus_reach_their_own() {
    on_stand_in(|link| {
        let (pair, bytes) = (Pair::new(link), pattern(1, 64_000));
        let ours = [1, 0].map(|gpu| Buffer::on(gpu, &bytes).register(&pair.client, Access::Local));
        let theirs = [0, 1].map(|gpu| Buffer::on(gpu, &[0; 64_000]).register(&pair.server, Access::Write));
        assert_eq!(theirs.each_ref().map(|region| region.gpu().unwrap().to_string()), ["cuda:0", "cuda:1"]);
        for (at, gpu) in (0..64_000).step_by(200).flat_map(|at| [(at, 0), (at, 1)]) {
            let rma = Rma::new(&ours[gpu], theirs[gpu].handle(), 200).local_offset(at).remote_offset(at as u64);
            pair.to_server.write(rma, Completion::Silent(0)).unwrap();
        }
        pair.to_server.write(Rma::new(&ours[0], theirs[0].handle(), 0).fence(), WAIT).unwrap();
        assert!(theirs.iter().all(|region| region.seen() == bytes));
    });
}

#[test]
fn copies_in_and_out_reach_the_gpu() {
    on_any_gpu(|link| {
        let (endpoint, mut bytes) = (Endpoint::bind(link).unwrap(), pattern(1, 2 * MIB));
        let region = on_gpu(&endpoint, &bytes);
        bytes[3..MIB + 10].copy_from_slice(&pattern(2, MIB + 7));
        region.copy_in(3, &bytes[3..MIB + 10]).unwrap();
        assert!(region.seen() == bytes && region.to_vec().unwrap() == bytes);
        let mut part = vec![0; MIB];
        region.copy_out(5, &mut part).unwrap();
        assert!(part == bytes[5..][..MIB]);
        assert_names(&region.copy_in(2 * MIB, &[1]).unwrap_err(), "out of the bounds");
        region.revoke();
        assert_eq!((region.copy_in(0, &[1]), region.copy_out(0, &mut [0])), (Err(Error::Closed), Err(Error::Closed)));
    });
}

#[test]
fn buffers_on_a_gpu_are_joined_and_moved_across_their_seams() {
    on_any_gpu(|link| {
        let (pair, lens) = (Pair::new(link), [MIB + 1, 3, 2 * MIB, 4099]);
        let len = lens.iter().sum();
        let [ours, theirs, back] = [(); 3].map(|()| lens.map(|len| Buffer::holding(&vec![0; len])));
        let join = |endpoint: &Endpoint, buffers: &[Buffer]| {
            let register = |buffer: &Buffer| crate::driver::register(endpoint, buffer.memory(), Access::ReadWrite);
            endpoint.join(buffers.iter().map(|buffer| register(buffer).unwrap())).unwrap()
        };
        let seen = |buffers: &[Buffer]| buffers.iter().flat_map(Buffer::seen).collect::<Vec<_>>();
        let (source, pool, target) =
            (join(&pair.client, &ours), join(&pair.server, &theirs), join(&pair.client, &back));
        let bytes = pattern(1, len);
        source.copy_in(0, &bytes).unwrap();
        let window = pool.window(&pair.to_client, Access::ReadWrite, [MIB..len, 0..MIB]).unwrap();
        pair.to_server.write(Rma::new(&source, window.handle(), len), WAIT).unwrap();
        assert!(seen(&theirs) == [&bytes[len - MIB..], &bytes[..len - MIB]].concat());
        pair.to_server.read(Rma::new(&target, window.handle(), len), WAIT).unwrap();
        assert!(seen(&back) == bytes && target.to_vec().unwrap() == bytes);

        let on_host = pair.client.allocate(1, Access::ReadWrite).unwrap();
        assert_names(&pair.client.join([source, on_host]).unwrap_err(), "piece 1 is in the host's memory");
    });
}
