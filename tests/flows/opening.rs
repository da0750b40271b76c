//! When further flows open and close.

use std::fs;

use crate::support::*;
use crate::*;

#[test]
fn writes_reads_and_long_messages_from_either_end_use_four_flows() {
    for bulk in [Bulk::Write, Bulk::Read, Bulk::Message] {
        for is_from_client in [true, false] {
            let (pair, network) = capped_pair(builder().dial_only(true), builder(), Cap::EachFlow);
            if is_from_client { Initiator::client(&pair) } else { Initiator::server(&pair) }.spread(bulk, &network, 4);
            pair.assert_works();
        }
    }
}

#[test]
fn flows_close_when_idle_and_open_again_for_the_next_transfer() {
    let (pair, network) = capped_pair(builder().key("secret"), builder().key("secret"), Cap::EachFlow);
    for bulk in [Bulk::Write, Bulk::Read] {
        let flows = Initiator::client(&pair).spread(bulk, &network, 4);
        Initiator::client(&pair).transfer_until(bulk, "the flows have helped", || flows[3].carried() > 2 * MIB);
        // Small messages keep no flow open.
        eventually("only the first flow is left", || {
            pair.assert_works();
            network.open_flows().len() == 1
        });
    }
    assert_eq!(network.flows().len(), 7);
}

#[test]
fn a_connection_has_the_smaller_of_its_two_limits() {
    for (client, server) in [(1, 4), (4, 1), (2, 8), (8, 6)] {
        let (pair, network) = capped_pair(builder().flows(client), builder().flows(server), Cap::EachFlow);
        Initiator::server(&pair).write_plenty();
        Initiator::server(&pair).spread(Bulk::Write, &network, client.min(server));
        assert_eq!(network.flows().len(), client.min(server));
    }
    for count in [0, 17] {
        assert_names(&builder().flows(count).bind(TCP).unwrap_err(), "use 1 to 16");
    }
}

#[test]
fn the_configuration_file_sets_the_limit() {
    let path = format!("{}/{}-flows.ini", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    fs::write(&path, "[wire]\ntransport = tcp\nip = 127.0.0.1\nflows = 2\n").unwrap();
    let role = |_: &str| {
        let (pair, network) = capped_pair(builder(), builder().device(&fabricci::devices().unwrap()[0]), Cap::EachFlow);
        Initiator::client(&pair).spread(Bulk::Write, &network, 2);
        assert_eq!(network.flows().len(), 2);
    };
    Process::spawn_with("", role, |command| command.env("CCI_CONFIG", &path)).finish();
    fs::remove_file(path).unwrap();
}

#[test]
fn short_messages_that_fill_the_line_open_no_flow() {
    let (pair, network) = usual_pair();
    for _ in 0..12 {
        (0..256).for_each(|_| pair.to_server.send_silent(&[1; 4 * KIB], 0).unwrap());
        (0..256).for_each(|_| assert_eq!(pair.server.received().len(), 4 * KIB));
    }
    assert_eq!(network.flows().len(), 1);
}

#[test]
fn flows_that_share_one_cap_close_although_the_transfer_goes_on() {
    let (pair, network) = capped_pair(builder(), builder(), Cap::WholeLine);
    Initiator::client(&pair).spread(Bulk::Write, &network, 4);
    Initiator::client(&pair).transfer_until(Bulk::Write, "only one is left", || network.open_flows().len() == 1);
}

#[test]
fn a_disconnect_delivers_what_is_queued_on_every_flow_and_closes_them_all() {
    let (pair, network) = usual_pair();
    Initiator::client(&pair).spread(Bulk::Message, &network, 4);
    let sent = [0, 1, 2].map(|number| Bytes::from(message(number, LEN - 1000 * number as usize)));
    sent.iter().for_each(|bytes| pair.to_server.send_bytes(bytes.clone(), Completion::Silent(0)).unwrap());
    pair.to_server.disconnect();
    assert!(sent.iter().all(|bytes| pair.server.received() == *bytes));
    assert_eq!(pair.server.disconnected(), DisconnectReason::Closed);
    eventually("every flow has closed", || network.open_flows().is_empty());
    assert_eq!(pair.client.counters().unwrap().connections_cut_short, 0);
}

#[test]
fn a_server_that_has_stopped_listening_keeps_its_flows_and_offers_no_more() {
    alone(|_| {
        if !system::private_network() {
            return;
        }
        let (pair, network) = usual_pair();
        let flows = Initiator::client(&pair).spread(Bulk::Write, &network, 4);
        pair.server.stop_listening();
        let _successor = builder().bind(pair.server.uri()).unwrap();
        Initiator::client(&pair).transfer_until(Bulk::Write, "they carry more", || flows[3].carried() > 2 * MIB);
        eventually("they are idle", || network.open_flows().len() == 1);
        Initiator::client(&pair).write_plenty();
        assert_eq!(network.flows().len(), 4);
    });
}

#[test]
fn a_forked_child_holds_none_of_the_flows() {
    fn sockets() -> usize {
        let targets = fs::read_dir("/proc/self/fd").unwrap().filter_map(|fd| fs::read_link(fd.unwrap().path()).ok());
        targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
    }
    let server = builder().bind(TCP).unwrap();
    let (network, target) =
        (CappedNetwork::to(server.uri(), MEGABITS, Cap::EachFlow), server.allocate(LEN, Access::Write));
    let client = Process::spawn(&network.uri, |uri| {
        let (before, endpoint) = (sockets(), builder().dial_only(true).bind(TCP).unwrap());
        let (connection, source) = (endpoint.reach(uri), endpoint.allocate(LEN, Access::Local).unwrap());
        let rma = Rma::new(&source, RemoteHandle::from_bytes(&endpoint.received()).unwrap(), LEN);
        eventually("four are open", || connection.write(rma, Completion::Blocking).is_ok() && sockets() == before + 4);
        system::await_fork(system::fork(|| assert_eq!(sockets(), before)));
        connection.write(rma, Completion::Blocking).unwrap();
    });
    server.admit().send_silent(&target.as_ref().unwrap().handle().to_bytes(), 0).unwrap();
    client.finish();
}
