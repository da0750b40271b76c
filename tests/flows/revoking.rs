//! Memory that is taken back while a frozen peer has its bytes on several flows.

use crate::support::*;
use crate::*;

const LONG: usize = 48 * MIB;

/// Starts a child that connects, and then reads or writes all of each handle that it is sent, as each line says. It tells
/// the outcome, and whether its memory has any byte of 9.
fn peer(endpoint: &Endpoint) -> (Process, Connection, CappedNetwork) {
    let network = CappedNetwork::to(endpoint.uri(), MEGABITS, Cap::EachFlow);
    let child = Process::spawn(&network.uri, |uri| {
        let endpoint = builder().bind(TCP).unwrap();
        let (connection, ours) =
            (endpoint.reach(uri), Memory::holding(&endpoint, Kind::Registered, &vec![1; LONG], Access::Local));
        loop {
            let rma = Rma::new(&ours, RemoteHandle::from_bytes(&endpoint.received()).unwrap(), LONG);
            let outcome = match &Parent::hear()[..] {
                "write" => connection.write(rma, Completion::Blocking),
                _ => connection.read(rma, Completion::Blocking),
            };
            Parent::tell(&format!("{outcome:?} {}", ours.contents().contains(&9)));
        }
    });
    (child, endpoint.admit(), network)
}

/// Freezes the child in the middle of its transfer, takes the memory back and fills it with 9, and lets the child go on.
fn revoke_in_mid_transfer(order: &str, by_window: bool) {
    let endpoint = builder().bind(TCP).unwrap();
    let (mut child, connection, network) = peer(&endpoint);
    let pool = Memory::new(&endpoint, Kind::Registered, LONG, Access::ReadWrite);
    let window = pool.window(&connection, Access::ReadWrite, [LONG / 2..LONG, 0..LONG / 2]).unwrap();
    connection.send_silent(&if by_window { window.handle() } else { pool.handle() }.to_bytes(), 0).unwrap();
    child.tell(order);
    eventually("every flow has carried data", || is_spread(&network, 4));
    // So each flow has bytes that are yet to come when the memory is taken back.
    network.flows().iter().for_each(|flow| flow.set_stalled(true));
    endpoint.assert_quiet();
    child.freeze();
    window.revoke();
    let (pool, mut vector) = if by_window { (Some(pool), vec![]) } else { (None, pool.deregister()) };
    pool.iter().for_each(|pool| pool.copy_in(0, &vec![9; LONG]).unwrap());
    vector.fill(9);
    network.flows().iter().for_each(|flow| flow.set_stalled(false));
    child.thaw();
    assert_eq!(child.hear(), "Err(Rma(Handle)) false");
    assert!(pool.as_ref().map_or(vector, Memory::contents) == vec![9; LONG], "a write landed after the revocation");

    let pool = Memory::holding(&endpoint, Kind::Registered, &vec![1; LONG], Access::ReadWrite);
    connection.send_silent(&pool.handle().to_bytes(), 0).unwrap();
    child.tell(order);
    assert_eq!(child.hear(), "Ok(()) false");
}

#[test]
fn no_write_on_any_flow_lands_once_its_window_or_region_is_taken_back() {
    [true, false].into_iter().for_each(|by_window| revoke_in_mid_transfer("write", by_window));
}

#[test]
fn a_frozen_reader_gets_nothing_on_any_flow_that_is_stored_after_the_revocation() {
    [true, false].into_iter().for_each(|by_window| revoke_in_mid_transfer("read", by_window));
}

#[test]
fn a_peer_that_is_killed_with_its_bytes_on_several_flows_leaves_none_open() {
    let endpoint = builder().bind(TCP).unwrap();
    let ((mut child, connection, network), pool) = (peer(&endpoint), endpoint.allocate(LONG, Access::Write).unwrap());
    connection.send_silent(&pool.handle().to_bytes(), 0).unwrap();
    child.tell("write");
    eventually("every flow has carried data", || is_spread(&network, 4));
    child.kill();
    assert_eq!(endpoint.disconnected(), DisconnectReason::Lost);
    eventually("every flow has closed", || network.open_flows().is_empty());
}
