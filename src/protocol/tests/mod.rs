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

use super::{Event, General, Notice, Settings};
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
        Event::Recv(_, message) => Seen::Recv(message.bytes().into()),
        Event::Notice(_, Notice::Sent, context) => Seen::Send(context, Ok(())),
        Event::Notice(_, Notice::SendFailed(fault), context) => Seen::Send(context, Err(fault.into())),
        Event::Notice(_, Notice::Connected, _) => Seen::Connect(Ok(())),
        Event::Notice(_, Notice::Accepted, _) => Seen::Accept(Ok(())),
        Event::Notice(_, Notice::Disconnected(reason), _) => Seen::Disconnected(reason),
        Event::Notice(_, Notice::KeepaliveTimedOut, _) => Seen::KeepaliveTimedOut,
        Event::General(General::Request(request)) => {
            pair.sides[side].accept(request.id, 0);
            Seen::Request
        }
        Event::General(General::ConnectFailed(_, error)) => Seen::Connect(Err(*error)),
        Event::General(General::AcceptFailed(_)) => Seen::Accept(Err(Error::Disconnected)),
        Event::Notice(_, Notice::Writable | Notice::Finished, _) | Event::General(_) => {
            panic!("an event that nothing asked for")
        }
    })
}

fn events(pair: &mut Pair, side: usize) -> Vec<Seen> {
    std::iter::from_fn(|| event(pair, side)).collect()
}
