//! RMA by the provider's own reads and writes: where it is used, its order, and that it stops.

use std::env;
use std::sync::atomic::{AtomicBool, Ordering};

use fabricci::RmaMethod;

use crate::assert_is;
use crate::support::*;

const PAGE: usize = 64 * KIB;

/// The method that docs/transports.md gives for a long RMA between two kinds of region.
fn documented(link: &str, kinds: (Kind, Kind)) -> RmaMethod {
    let both_allocated = kinds == (Kind::Allocated, Kind::Allocated);
    let is_native = match provider(link) {
        _ if env::var_os("FABRICCI_TEST_FRAMES").is_some() => false,
        Some("verbs" | "efa" | "cxi") => true,
        Some("psm3") => both_allocated && env::var_os("FI_PSM3_TAGGED_RMA").is_some(),
        _ => false,
    };
    if is_native { RmaMethod::Native } else { RmaMethod::Frames }
}

#[test]
fn ranges_and_pages_use_the_documented_method_and_windows_use_frames() {
    each_link(|link| {
        let pair = Pair::new(link);
        assert_eq!(pair.to_server.rma_method(), None);
        let (data, ours, theirs) = (pattern(1, 8 * PAGE), [0, 1, 2, 3, 4, 5, 6, 7], [5, 2, 7, 0, 3, 6, 1, 4]);
        for kinds in Kind::pairs() {
            let expected = match transport(link) {
                Transport::Sm if kinds.1 == Kind::Allocated => RmaMethod::Copy,
                // There it depends on what the kernel allows.
                Transport::Sm => continue,
                _ => documented(link, kinds),
            };
            let source = Memory::holding(&pair.client, kinds.0, &data, Access::Local);
            let target = Memory::new(&pair.client, kinds.0, data.len(), Access::Local);
            let remote = Memory::new(&pair.server, kinds.1, data.len(), Access::ReadWrite);
            let window = remote.window(&pair.to_client, Access::ReadWrite, std::iter::once(0..data.len())).unwrap();
            // On shared memory a window's frames are pulled, which the bulk suite tests.
            let through_window = (transport(link) != Transport::Sm).then_some((window.handle(), RmaMethod::Frames));
            for (handle, expected) in [(remote.handle(), expected)].into_iter().chain(through_window) {
                let range = |region| Rma::new(region, handle, data.len());
                let pages = |region| Rma::pages(region, handle, PAGE, &ours, &theirs);
                for (write, read) in [(range(&source), range(&target)), (pages(&source), pages(&target))] {
                    target.copy_in(0, &vec![0; data.len()]).unwrap();
                    pair.to_server.write(write, Completion::Blocking).unwrap();
                    assert_eq!(pair.to_server.rma_method(), Some(expected), "{kinds:?}");
                    pair.to_server.read(read, Completion::Blocking).unwrap();
                    assert_eq!(pair.to_server.rma_method(), Some(expected), "{kinds:?}");
                    assert!(target.contents() == data, "{kinds:?}");
                }
                assert!(remote.range(5 * PAGE, PAGE) == data[..PAGE], "{kinds:?}");
            }
        }
    });
}

#[test]
fn more_pages_than_one_batch_holds_are_in_place_before_their_message() {
    each_link(|link| {
        let (pair, page, count) = (Pair::new(link), 32 * KIB, 600);
        let data = pattern(2, page * count as usize);
        let source = Memory::holding(&pair.client, Kind::Allocated, &data, Access::Local);
        let remote = Memory::new(&pair.server, Kind::Allocated, data.len(), Access::Write);
        let (ours, theirs): (Vec<u32>, Vec<u32>) = (0..count).map(|number| (number, number * 7 % count)).unzip();
        pair.to_server.write(Rma::pages(&source, remote.handle(), page, &ours, &theirs).message(b"done"), 1).unwrap();
        assert_eq!(pair.server.received(), b"done");
        let landed = remote.contents();
        assert!(data.chunks(page).zip(theirs).all(|(sent, to)| landed[to as usize * page..][..page] == *sent));
        assert_eq!(pair.client.sent(), (1, Ok(())));
    });
}

#[test]
fn of_several_rmas_to_the_same_bytes_the_last_one_stays() {
    each_link(|link| {
        let (pair, count) = (Pair::new(link), 12);
        let data = pattern(3, count * PAGE);
        let ours = Memory::holding(&pair.client, Kind::Allocated, &data, Access::Local);
        let theirs = Memory::holding(&pair.server, Kind::Allocated, &data, Access::ReadWrite);
        let page = Rma::new(&ours, theirs.handle(), PAGE);
        for last in (count / 2..count).rev() {
            (1..=last).for_each(|number| pair.to_server.write(page.local_offset(number * PAGE), 0).unwrap());
            (1..=last).for_each(|number| pair.to_server.read(page.remote_offset((number * PAGE) as u64), 0).unwrap());
            (0..2 * last).for_each(|_| assert_eq!(pair.client.sent(), (0, Ok(()))));
            assert!([&ours, &theirs].iter().all(|region| region.range(0, PAGE) == data[last * PAGE..][..PAGE]));
        }
    });
}

/// On `sm` a peer that is frozen in mid-copy finishes it later, and an adapter may end a transfer with its connection.
fn cuts_cleanly(link: &str) -> bool {
    !matches!(transport(link), Transport::Sm | Transport::Verbs)
}

#[test]
fn a_revoked_region_that_stays_in_view_is_never_written_and_the_write_fails() {
    const LEN: usize = 32 * MIB;
    each_link(|link| {
        if !cuts_cleanly(link) {
            return;
        }
        let endpoint = Endpoint::bind(link).unwrap();
        let writer = Process::spawn(link, |link| {
            let endpoint = Endpoint::bind(link).unwrap();
            let connection = endpoint.reach(&Parent::hear());
            let ours = Memory::holding(&endpoint, Kind::Allocated, &vec![1; LEN], Access::Local);
            loop {
                let rma = Rma::new(&ours, RemoteHandle::from_bytes(&endpoint.received()).unwrap(), LEN);
                let mut written = 0u8;
                let error = loop {
                    match connection.write(rma, Completion::Blocking) {
                        Ok(()) => written = 1,
                        Err(error) => break error,
                    }
                };
                assert_eq!(error, Error::Rma(RmaFault::Handle));
                connection.send_silent(&[written], 0).unwrap();
            }
        });
        writer.tell(endpoint.uri());
        let connection = endpoint.admit();
        for _ in 0..3 {
            let region = Memory::new(&endpoint, Kind::Allocated, LEN, Access::Write);
            connection.send_silent(&region.handle().to_bytes(), 0).unwrap();
            eventually("the write has begun", || region.range(MIB, 1) == [1]);
            writer.freeze();
            region.revoke();
            let at_revocation = region.contents();
            region.copy_in(0, &vec![2; LEN]).unwrap();
            writer.thaw();
            let succeeded = endpoint.received() == [1];
            assert!(region.contents() == vec![2; LEN], "a revoked region was written");
            assert!(!succeeded || at_revocation == vec![1; LEN], "a write succeeded that did not land");
        }
    });
}

#[test]
fn a_stale_handle_changes_nothing_before_the_news_has_come_nor_behind_other_rma() {
    each_link(|link| {
        if !cuts_cleanly(link) {
            return;
        }
        // The client polls only inside its calls, so it begins each RMA below with a grant that is out of date.
        let (client, server) = (Endpoint::builder().progress(Progress::Manual), Endpoint::builder());
        let pair = Pair::with(link, client, server, Attribute::ReliableOrdered);
        let ours = Memory::holding(&pair.client, Kind::Allocated, &vec![1; 16 * MIB], Access::Local);
        let lasting = Memory::new(&pair.server, Kind::Allocated, 16 * MIB, Access::Write);
        for writes in [false, true] {
            let doomed = Memory::holding(&pair.server, Kind::Allocated, &[2; PAGE], Access::ReadWrite);
            let (rma, long) = (Rma::new(&ours, doomed.handle(), PAGE), Rma::new(&ours, lasting.handle(), 16 * MIB));
            [rma, long].into_iter().for_each(|rma| pair.to_server.write(rma, Completion::Blocking).unwrap());
            doomed.revoke();
            if writes {
                pair.to_server.write(long, Completion::Silent(0)).unwrap();
                pair.to_server.write(rma.local_offset(PAGE), 1).unwrap();
            } else {
                pair.to_server.read(rma, 1).unwrap();
            }
            assert_eq!(pair.client.sent(), (1, Err(Error::Rma(RmaFault::Handle))));
            assert!(ours.range(0, PAGE) == [1; PAGE]);
            pair.to_server.write(long, Completion::Blocking).unwrap();
        }
    });
}

#[test]
fn a_read_that_failed_with_its_connection_never_lands() {
    each_link(|link| {
        // An adapter serves a read whatever its process does.
        if !cuts_cleanly(link) || matches!(provider(link), Some("efa" | "cxi")) {
            return;
        }
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let remote = Remote::open(&endpoint, &echo.uri, 4 * MIB);
        write_and_read_back(&endpoint, &remote.connection, Kind::Allocated, remote.handle(Kind::Allocated), 1);
        let target = Memory::new(&endpoint, Kind::Allocated, 4 * MIB, Access::Local);
        remote.connection.set_send_timeout(Some(ms(200))).unwrap();
        echo.freeze();
        remote.connection.read(Rma::new(&target, remote.handle(Kind::Allocated), 4 * MIB), 0).unwrap();
        assert_eq!(endpoint.completions_then_end(1).0, 0);
        echo.thaw();
        Remote::open(&endpoint, &echo.uri, 4 * MIB).exercise(&endpoint);
        assert!(target.contents() == vec![0; 4 * MIB], "the read landed after it had failed");
    });
}

#[test]
fn regions_that_peers_have_used_leave_no_mapping_behind() {
    // Twenty of these are far more than the allocator or a provider adds meanwhile.
    const LEN: usize = 32 * MIB;
    each_link_alone(|link| {
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let touch = |endpoint: &Endpoint, connection: &Connection, handle| {
            let ours = endpoint.allocate(LEN, Access::Local).unwrap();
            connection.write(Rma::new(&ours, handle, PAGE), Completion::Blocking).unwrap();
        };
        let use_and_leave = || {
            let remote = Remote::open(&endpoint, &echo.uri, LEN);
            touch(&endpoint, &remote.connection, remote.handle(Kind::Allocated));
            remote.connection.disconnect();
        };
        let pair = Pair::new(link);
        let use_and_drop = || {
            let theirs = Memory::new(&pair.server, Kind::Allocated, LEN, Access::Write);
            touch(&pair.client, &pair.to_server, theirs.handle());
        };
        // Neighbouring scratch pages merge into one mapping, so it is their size that shows a leak.
        let size = |process: u32| {
            let pages = std::fs::read_to_string(format!("/proc/{process}/statm")).unwrap();
            pages.split(' ').next().unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
        };
        for (process, cycle) in [(echo.id(), &use_and_leave as &dyn Fn()), (std::process::id(), &use_and_drop)] {
            cycle();
            let before = size(process);
            (0..20).for_each(|_| cycle());
            eventually("the address space is given back", || size(process) < before + 10 * LEN);
        }
        assert_is!(endpoint.get_event(), None);
    });
}

/// Starts a read that the strict provider's adapter cannot finish, since its peer's stops with the process.
fn stalled_read(link: &str, test: impl FnOnce(&Endpoint, &Echo, &Memory)) {
    if env::var_os("STRICT_PROVIDER_PROFILE").is_some()
        && documented(link, (Kind::Registered, Kind::Allocated)) == RmaMethod::Native
    {
        let (echo, endpoint) = (Echo::start(link), Endpoint::bind(link).unwrap());
        let remote = Remote::open(&endpoint, &echo.uri, MIB);
        let target = Memory::new(&endpoint, Kind::Registered, MIB, Access::Local);
        let rma = Rma::new(&target, remote.handle(Kind::Allocated), MIB);
        remote.connection.read(rma, Completion::Blocking).unwrap();
        target.copy_in(0, &vec![1; MIB]).unwrap();
        echo.freeze();
        remote.connection.read(rma, 1).unwrap();
        test(&endpoint, &echo, &target);
    }
}

#[test]
fn a_deregistration_waits_for_the_adapter_and_the_endpoint_works_meanwhile() {
    each_link(|link| {
        let other = Echo::start(link);
        stalled_read(link, |endpoint, echo, target| {
            let region: &Region = target;
            std::thread::scope(|scope| {
                let revoking = scope.spawn(|| region.revoke());
                eventually("the revocation has begun", || region.copy_out(0, &mut [0]).is_err());
                let connection =
                    endpoint.connect_blocking(&other.uri, b"", Attribute::ReliableOrdered, 0, None).unwrap();
                connection.send_blocking(b"meanwhile").unwrap();
                assert!(!revoking.is_finished(), "the endpoint was held up, or the memory was given back too soon");
                echo.thaw();
            });
            // SAFETY: the memory is still ours, and nothing writes it any more.
            #[allow(unsafe_code)]
            let bytes = unsafe { region.as_slice() };
            assert!(!bytes.contains(&1), "the read had not ended");
        });
    });
}

#[test]
fn an_adapters_failure_is_not_called_a_stale_handle() {
    each_link(|link| {
        stalled_read(link, |endpoint, _, _| assert_eq!(endpoint.sent(), (1, Err(Error::Rma(RmaFault::Transfer)))));
    });
}

/// From now on, no completion queue of the strict provider's can be read in this process.
#[allow(unsafe_code)]
fn fail_the_device() {
    let folders = env::var("FI_PROVIDER_PATH").unwrap();
    // SAFETY: the library is loaded already, and this is the variable's type.
    unsafe {
        let provider = libloading::Library::new(format!("{}/libstrict-fi.so", folders.split(':').next().unwrap()));
        let flag = *provider.unwrap().get::<*const AtomicBool>(b"strict_device_has_failed").unwrap();
        (*flag).store(true, Ordering::SeqCst);
    }
}

#[test]
fn a_device_that_fails_gives_back_its_regions_and_ends_its_connections() {
    each_link_alone(|link| {
        stalled_read(link, |endpoint, echo, target| {
            fail_the_device();
            let region: &Region = target;
            region.revoke();
            assert_is!(endpoint.wait_event(), OwnedEvent::DeviceFailed { .. });
            assert_is!(endpoint.sent(), (1, Err(_)));
            assert_eq!(endpoint.disconnected(), DisconnectReason::Lost);
            let refusal = endpoint.connect_blocking(&echo.uri, b"", Attribute::ReliableOrdered, 0, None).unwrap_err();
            assert_names(&refusal, "read the completion queue");

            echo.thaw();
            let busy = || rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
            let before = busy();
            assert_is!(endpoint.wait_event_timeout(Duration::from_secs(1)), None);
            let mut descriptor = [rustix::event::PollFd::new(endpoint, rustix::event::PollFlags::IN)];
            assert_is!(endpoint.get_event(), None);
            assert_eq!(rustix::event::poll(&mut descriptor, Some(&Default::default())), Ok(0));
            assert!(Duration::try_from(busy() - before).unwrap() < Duration::from_millis(200), "the wait spins");
            // SAFETY: the memory is still ours, and nothing writes it any more.
            #[allow(unsafe_code)]
            let bytes = unsafe { region.as_slice() };
            assert!(bytes.iter().all(|&byte| byte == 1), "the read went on");
        });
    });
}
