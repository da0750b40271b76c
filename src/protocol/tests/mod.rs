//! The protocol on the simulated link.

mod formats;
mod long_rma;
mod model;
mod random;
mod timers;

use super::sim::{Nature, Pair};
use super::{Notice, Rare, Settings};
use crate::error::{DisconnectReason, Error};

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

fn pair() -> Pair {
    pair_with(|_, _| {})
}

/// Takes the next event of a side. A request is accepted.
fn event(pair: &mut Pair, side: usize) -> Option<Seen> {
    let item = pair.sides[side].take()?;
    Some(match item.notice {
        Notice::Recv { payload, .. } => Seen::Recv(payload.bytes().into()),
        Notice::Send { context, fault } => Seen::Send(context, fault.map_or(Ok(()), |fault| Err(fault.into()))),
        Notice::Other(rare) => match *rare {
            Rare::Request(_) => {
                pair.sides[side].accept(item.id, 0);
                Seen::Request
            }
            Rare::Connect(_, outcome) => Seen::Connect(outcome.map(drop)),
            Rare::Accept(_, outcome) => Seen::Accept(outcome.map(drop)),
            Rare::Disconnected(reason, _) => Seen::Disconnected(reason),
            Rare::KeepaliveTimedOut => Seen::KeepaliveTimedOut,
            Rare::Failed(error) => panic!("{error}"),
        },
        Notice::Writable | Notice::Wake(_) => panic!("an event that nothing asked for"),
    })
}

fn events(pair: &mut Pair, side: usize) -> Vec<Seen> {
    std::iter::from_fn(|| event(pair, side)).collect()
}
