//! The exchange with which two ends prove that they hold the key, before the usual `HELLO`.
//!
//! | From | Frame | Body, after `Versions` |
//! |---|---|---|
//! | client | `HELLO`, flagged `NONCE` | the client's nonce |
//! | server | `WELCOME`, flagged `NONCE` | the server's nonce |
//! | client | `HELLO`, flagged `PROOF` | the client's proof |
//! | server | `WELCOME`, flagged `PROOF` | the server's proof |
//!
//! The client proves first, so a stranger who dials a server gets nothing to test guesses against.

use std::time::Duration;

use crate::error::{DisconnectReason, Error, Result};
use crate::key::{Key, Nonce, Nonces, Role};
use crate::link::Header;
use crate::memory::Span;
use crate::os;
use crate::protocol::conn::Conn;
use crate::protocol::open::handshake::Refusal;
use crate::protocol::open::peer::{Exchange, Phase};
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{self, BadFrame, kind};

/// The flags of the exchange's frames.
pub(crate) const NONCE: u8 = 1;
pub(crate) const PROOF: u8 = 2;
/// How long a server with a key waits for each of a client's frames.
pub(crate) const STEP_TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const UNPROVEN: &str = "the peer did not prove that it holds the key";

pub(crate) fn nonce() -> Result<Nonce> {
    let words = [os::random()?, os::random()?, os::random()?, os::random()?];
    Ok(zerocopy::transmute!(words))
}

impl Conn {
    /// Starts the exchange. The body of the usual `HELLO` waits for its end.
    pub(crate) fn offer_key(&mut self, nonce: Nonce, hello: Vec<u8>) {
        self.receiver.owe_handshake(kind::HELLO, NONCE, &nonce);
        self.lifecycle.exchange = Some(Box::new(Exchange::ServerNonce(nonce, hello)));
    }

    /// Takes a frame from a peer that has yet to prove itself.
    pub(crate) fn take_exchange(
        &mut self,
        state: &mut EndpointState,
        exchange: Exchange,
        header: Header,
        body: Span<'_>,
    ) -> Result<(), BadFrame> {
        let key: Key = state.settings.key.clone().expect("only an endpoint with a key starts an exchange");
        let next = match (exchange, header.kind(), header.flags()) {
            (Exchange::ClientNonce, kind::HELLO, flags) => {
                if flags != NONCE {
                    self.refuse(state, Refusal::KeylessClient);
                    return Ok(());
                }
                let client = wire::parse(body)?.0;
                let Ok(server) = nonce().map_err(|error| self.end(state, DisconnectReason::Closed, error)) else {
                    return Ok(());
                };
                self.answer_client(state, NONCE, server);
                Some(Exchange::ClientProof(Nonces { client, server }))
            }
            (Exchange::ServerNonce(client, hello), kind::WELCOME, NONCE) => {
                let nonces = Nonces { client, server: wire::parse(body)?.0 };
                self.receiver.owe_handshake(kind::HELLO, PROOF, &key.prove(Role::Client, &nonces));
                Some(Exchange::ServerProof(nonces, hello))
            }
            (Exchange::ClientProof(nonces), kind::HELLO, PROOF) => {
                match key.verifies(Role::Client, &nonces, &wire::parse(body)?.0) {
                    true => self.answer_client(state, PROOF, key.prove(Role::Server, &nonces)),
                    false => self.refuse(state, Refusal::WrongKey),
                }
                None
            }
            (Exchange::ServerProof(nonces, hello), kind::WELCOME, PROOF)
                if key.verifies(Role::Server, &nonces, &wire::parse(body)?.0) =>
            {
                self.receiver.owe_handshake(kind::HELLO, 0, &hello);
                None
            }
            (Exchange::ServerNonce(..) | Exchange::ServerProof(..), kind::WELCOME, _) => {
                let error = self.unauthenticated(UNPROVEN);
                self.end(state, DisconnectReason::Closed, error);
                None
            }
            _ => return Err(BadFrame("a frame that is not part of the key exchange")),
        };
        self.lifecycle.exchange = next.map(Box::new);
        self.mark_dirty(state);
        Ok(())
    }

    fn answer_client(&mut self, state: &mut EndpointState, flags: u8, body: [u8; 32]) {
        self.receiver.owe_handshake(kind::WELCOME, flags, &body);
        self.enter(state, Phase::Greeting, Some(STEP_TIMEOUT));
    }

    pub(crate) fn unauthenticated(&self, reason: &str) -> Error {
        Error::Authentication { uri: self.peer.uri.clone(), reason: reason.into() }
    }
}
