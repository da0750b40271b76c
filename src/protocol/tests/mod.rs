//! The protocol on the simulated link.

mod batching;
mod fairness;
mod flow;
mod formats;
mod keys;
mod long_messages;
mod long_rma;
mod model;
mod pausing;
mod random;
mod timers;

use super::{ConnectionEvent, EndpointEvent, NextEvent, Settings};
use crate::error::{DisconnectReason, Error};
use crate::testing::sim::{Nature, Pair};

/// What these tests compare of an event.
#[derive(Debug, PartialEq)]
enum Seen {
    Request,
    Connect(Result<(), Error>),
    Accept(Result<(), Error>),
    Recv(Vec<u8>),
    Send(u64, Result<(), Error>),
    Disconnected(DisconnectReason),
    KeepaliveTimedOut,
}

fn pair_with(change: impl Fn(usize, &mut Settings)) -> Pair {
    let mut settings = [Settings::default(), Settings::default()];
    settings.iter_mut().enumerate().for_each(|(side, settings)| change(side, settings));
    Pair::new(Nature::default(), settings)
}

fn pair_on(nature: Nature) -> Pair {
    Pair::new(nature, Default::default())
}

fn pair() -> Pair {
    pair_with(|_, _| {})
}

/// Takes the next event of a side. A request is accepted.
fn event(pair: &mut Pair, side: usize) -> Option<Seen> {
    Some(match pair.take(side)? {
        NextEvent::Recv(_, message) => Seen::Recv(message.bytes().into()),
        NextEvent::Connection(_, ConnectionEvent::Sent, context) => Seen::Send(context, Ok(())),
        NextEvent::Connection(_, ConnectionEvent::SendFailed(fault), context) => Seen::Send(context, Err(fault.into())),
        NextEvent::Connection(_, ConnectionEvent::Connected, _) => Seen::Connect(Ok(())),
        NextEvent::Connection(_, ConnectionEvent::Accepted, _) => Seen::Accept(Ok(())),
        NextEvent::Connection(_, ConnectionEvent::Disconnected(reason), _) => Seen::Disconnected(reason),
        NextEvent::Connection(_, ConnectionEvent::KeepaliveTimedOut, _) => Seen::KeepaliveTimedOut,
        NextEvent::Endpoint(EndpointEvent::Request(request)) => {
            pair.sides[side].accept(request.id, 0);
            Seen::Request
        }
        NextEvent::Endpoint(EndpointEvent::ConnectFailed(_, error)) => Seen::Connect(Err(*error)),
        NextEvent::Endpoint(EndpointEvent::AcceptFailed(_)) => Seen::Accept(Err(Error::Disconnected)),
        NextEvent::Connection(_, ConnectionEvent::Writable | ConnectionEvent::Finished, _) | NextEvent::Endpoint(_) => {
            panic!("an event that nothing asked for")
        }
    })
}

fn events(pair: &mut Pair, side: usize) -> Vec<Seen> {
    std::iter::from_fn(|| event(pair, side)).collect()
}
