//! The first release knows nothing of GPUs, and reaches their memory all the same.

use super::driver::{self, Buffer};
use super::peer::puppet::{FLOOD_WRITES, MESSAGE_LEN};
use super::version_1::{ask, borrow_region, meet};
use super::*;

const LEN: usize = 3 * MIB;

/// Runs `test` on each link, in a process that has the stand-in for the driver.
fn on_stand_in(test: fn(&str)) {
    let (peers, library) = (env::join_paths(&*RELEASED_PEERS).unwrap(), driver::stand_in(13000));
    for link in links().iter().filter(|_| !RELEASED_PEERS.is_empty()) {
        let mut child =
            Process::spawn_with(link, test, |command| command.env(PREBUILT, &peers).env(driver::LIBRARY, &library));
        child.outcome(9 * PATIENCE).unwrap_or_else(|how| panic!("failed on {link} ({how})"));
    }
}

#[test]
fn it_is_either_end_of_an_rma_with_a_gpu() {
    on_stand_in(|link| {
        let (mut puppet, endpoint, connection) = meet(link).unwrap();
        let [first, second] =
            [1, 2].map(|key| Buffer::holding(&pattern(key, LEN)).register(&endpoint, Access::ReadWrite));
        let theirs = borrow_region(&mut puppet, &endpoint);
        connection.write(Rma::new(&first, theirs, LEN), Completion::Blocking).unwrap();
        connection.send_blocking(&second.handle().to_bytes()).unwrap();
        assert_eq!(ask(&mut puppet, "write"), "Ok(())");
        assert!(second.seen() == pattern(1, LEN));

        second.copy_in(0, &pattern(3, LEN)).unwrap();
        connection.send_blocking(&second.handle().to_bytes()).unwrap();
        assert_eq!(ask(&mut puppet, "refill"), "Ok(())");
        connection.read(Rma::new(&first, theirs, LEN), Completion::Blocking).unwrap();
        assert!(first.seen() == pattern(3, LEN));
    });
}

#[test]
fn its_flood_at_a_stalled_gpu_is_held_by_its_window_or_refused_and_only_what_landed_is_told() {
    on_stand_in(|link| {
        let (mut puppet, endpoint, connection) = meet(link).unwrap();
        let region = Buffer::holding(&vec![1; LEN]).register(&endpoint, Access::Write);
        connection.send_blocking(&region.handle().to_bytes()).unwrap();
        driver::stall(true);
        puppet.tell("flood");
        // Only tcp's frames are so long that a window of them is over the bound.
        let (is_refused, arrived) = (transport(link) == Transport::Tcp, || connection.counters().unwrap());
        eventually("it has come", || arrived().bytes_received >= if is_refused { MESSAGE_LEN as u64 } else { 1 });
        endpoint.assert_quiet();
        assert!(arrived().messages_received as usize * LEN <= 128 * MIB + 2 * LEN);
        driver::stall(false);
        let landed: u64 = puppet.hear().strip_suffix(" succeeded").unwrap().parse().unwrap();
        assert!(landed > 10 && (landed < FLOOD_WRITES || !is_refused), "{landed} landed");
        (0..landed).for_each(|_| assert_eq!(endpoint.received(), b"landed"));
        assert_eq!(number_of(&endpoint.received()), 0);
        assert!(region.seen() == vec![0; LEN]);
    });
}
