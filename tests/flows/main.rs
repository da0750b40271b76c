//! One `tcp` connection on several sockets, through a relay that caps the rate of each.

#[path = "../support/mod.rs"]
mod support;

mod breaking;
mod opening;
mod revoking;
mod strangers;

use std::sync::Arc;

use fabricci::Bytes;
use support::*;

const TCP: &str = "tcp://127.0.0.1:0";
/// Slow enough that a debug build on a busy machine keeps up with four flows.
const MEGABITS: f64 = 250.0;
const LEN: usize = 4 * MIB;

fn builder() -> Builder {
    Endpoint::builder().max_send_size(LEN)
}

/// A pair whose client has dialled through the network.
fn capped_pair(client: Builder, server: Builder, cap: Cap) -> (Pair, CappedNetwork) {
    let (client, server) = (client.bind(TCP).unwrap(), server.bind(TCP).unwrap());
    let network = CappedNetwork::to(server.uri(), MEGABITS, cap);
    client.ask(&network.uri);
    let to_client = server.admit();
    let to_server = client.connected().unwrap();
    (Pair { client, server, to_server, to_client }, network)
}

fn usual_pair() -> (Pair, CappedNetwork) {
    capped_pair(builder(), builder(), Cap::EachFlow)
}

#[derive(Clone, Copy, Debug)]
enum Bulk {
    Write,
    Read,
    Message,
}

/// One end of a pair as the one that starts transfers, and the other end.
#[derive(Clone, Copy)]
struct Initiator<'a> {
    endpoint: &'a Endpoint,
    connection: &'a Connection,
    peer: &'a Endpoint,
}

impl<'a> Initiator<'a> {
    fn client(pair: &'a Pair) -> Self {
        Self { endpoint: &pair.client, connection: &pair.to_server, peer: &pair.server }
    }

    fn server(pair: &'a Pair) -> Self {
        Self { endpoint: &pair.server, connection: &pair.to_client, peer: &pair.client }
    }

    /// Repeats a transfer until `is_done`, and checks the bytes of each.
    #[track_caller]
    fn transfer_until(self, bulk: Bulk, what: &str, mut is_done: impl FnMut() -> bool) {
        let data = Bytes::from(pattern(7, LEN));
        let (owner_of_source, owner_of_target) =
            if let Bulk::Read = bulk { (self.peer, self.endpoint) } else { (self.endpoint, self.peer) };
        let source = Memory::holding(owner_of_source, Kind::Registered, &data, Access::Read);
        eventually(what, || {
            let target = Memory::new(owner_of_target, Kind::Registered, LEN, Access::Write);
            match bulk {
                Bulk::Write => self.connection.write(Rma::new(&source, target.handle(), LEN), Completion::Blocking),
                Bulk::Read => self.connection.read(Rma::new(&target, source.handle(), LEN), Completion::Blocking),
                Bulk::Message => self.connection.send_bytes(data.clone(), Completion::Blocking),
            }
            .unwrap();
            let arrived = if let Bulk::Message = bulk { self.peer.received() } else { target.contents() };
            assert!(arrived == data, "{bulk:?} damaged the data");
            is_done()
        });
    }

    /// Returns the flows, once `count` are open and each has carried bulk data.
    #[track_caller]
    fn spread(self, bulk: Bulk, network: &CappedNetwork, count: usize) -> Vec<Arc<RelayedFlow>> {
        self.transfer_until(bulk, "every flow has carried data", || is_spread(network, count));
        network.open_flows()
    }

    /// Moves three times what would open flows.
    #[track_caller]
    fn write_plenty(self) {
        let mut rounds = 0..3;
        self.transfer_until(Bulk::Write, "the writes are done", || rounds.next().is_none());
    }
}

fn is_spread(network: &CappedNetwork, count: usize) -> bool {
    let flows = network.open_flows();
    flows.len() == count && flows.iter().all(|flow| flow.carried() > 200 * KIB)
}
