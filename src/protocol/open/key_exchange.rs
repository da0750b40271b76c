//! The exchange with which two ends prove that they hold the key, before the usual `HELLO`.
//!
//! | From | Frame | Body, after `Versions` |
//! |---|---|---|
//! | client | `HELLO`, flagged `NONCE` | the client's nonce |
//! | server | `WELCOME`, flagged `NONCE` | the server's nonce |
//! | client | `HELLO`, flagged `PROOF` | the client's proof |
//! | server | `WELCOME`, flagged `PROOF` | the server's proof |
//!
//! The client proves first, so a stranger who dials a server gets nothing to test guesses against. The server
//! answers with whichever of its keys the client proved.

use super::lifecycle::{KeyExchange, Phase};
use super::refusal::{Refusal, STRANGER_TIMEOUT};
use crate::error::{DisconnectReason, Result};
use crate::key::{Challenge, Nonce, Role};
use crate::link::Header;
use crate::memory::Span;
use crate::os;
use crate::protocol::conn::Conn;
use crate::protocol::state::EndpointState;
use crate::protocol::wire::flag::{NONCE, PROOF};
use crate::protocol::wire::{self, BadFrame, kind};

pub(super) const UNPROVEN: &str = "the peer did not prove that it holds the key";

pub(super) fn new_nonce() -> Result<Nonce> {
    let words = [os::random()?, os::random()?, os::random()?, os::random()?];
    Ok(zerocopy::transmute!(words))
}

impl Conn {
    /// Starts the exchange. The body of the usual `HELLO` waits for its end.
    pub(super) fn start_key_exchange(&mut self, nonce: Nonce, hello: Vec<u8>) {
        self.receiver.owe_handshake(kind::HELLO, NONCE, &nonce);
        self.lifecycle.key_exchange = Some(Box::new(KeyExchange::ServerNonce(nonce, hello)));
    }

    /// Takes a frame from a peer that has yet to prove itself.
    pub(super) fn continue_key_exchange(
        &mut self,
        state: &mut EndpointState,
        awaited: KeyExchange,
        header: Header,
        body: Span<'_>,
    ) -> Result<(), BadFrame> {
        let key = state.settings.key.clone().expect("only an endpoint with a key starts an exchange");
        let mut next = None;
        match (awaited, header.kind(), header.flags()) {
            (KeyExchange::ClientNonce, kind::HELLO, NONCE) => match (wire::parse(body)?.0, new_nonce()) {
                (client, Ok(server)) => {
                    self.answer_client(state, NONCE, server);
                    next = Some(KeyExchange::ClientProof(self.challenge(client, server)));
                }
                (_, Err(error)) => self.end(state, DisconnectReason::Closed, error),
            },
            (KeyExchange::ClientNonce, kind::HELLO, _) => self.refuse(state, Refusal::KeylessClient),
            (KeyExchange::ServerNonce(client, hello), kind::WELCOME, NONCE) => {
                let challenge = self.challenge(client, wire::parse(body)?.0);
                self.receiver.owe_handshake(kind::HELLO, PROOF, &key.prove(Role::Client, &challenge));
                next = Some(KeyExchange::ServerProof(challenge, hello));
            }
            (KeyExchange::ClientProof(challenge), kind::HELLO, PROOF) => {
                let proof = wire::parse(body)?.0;
                let mut keys = [key].into_iter().chain(state.settings.second_key.clone());
                match keys.find(|key| key.verifies(Role::Client, &challenge, &proof)) {
                    Some(key) => self.answer_client(state, PROOF, key.prove(Role::Server, &challenge)),
                    None => self.refuse(state, Refusal::WrongKey),
                }
            }
            (KeyExchange::ServerProof(challenge, hello), kind::WELCOME, PROOF)
                if key.verifies(Role::Server, &challenge, &wire::parse(body)?.0) =>
            {
                self.receiver.owe_handshake(kind::HELLO, 0, &hello);
            }
            (KeyExchange::ServerNonce(..) | KeyExchange::ServerProof(..), kind::WELCOME, _) => {
                self.end(state, DisconnectReason::Closed, self.peer.unauthenticated(UNPROVEN));
            }
            _ => return Err(BadFrame("a frame that is not part of the key exchange")),
        }
        self.lifecycle.key_exchange = next.map(Box::new);
        self.mark_dirty(state);
        Ok(())
    }

    fn challenge(&mut self, client: Nonce, server: Nonce) -> Challenge {
        Challenge { client, server, binding: self.lifecycle.binding.take().map(|binding| *binding) }
    }

    fn answer_client(&mut self, state: &mut EndpointState, flags: u8, body: [u8; 32]) {
        self.receiver.owe_handshake(kind::WELCOME, flags, &body);
        self.enter(state, Phase::Greeting, Some(STRANGER_TIMEOUT));
    }
}
