//! The shared secret, and the proofs with which two ends show each other that they hold it.
//!
//! A proof is an HMAC-SHA-256 of its maker's role and both ends' nonces. The nonces make a recorded proof useless,
//! and the role keeps one end's proof from being sent back as the other's.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::error::{Error, Result};

/// Far above any real key. It ends the read if the path names something endless, such as `/dev/urandom`.
const MAX_FILE: usize = 4096;

/// Random bytes that one end picks for one handshake.
pub(crate) type Nonce = [u8; 32];
pub(crate) type Proof = [u8; 32];

/// Which end makes a proof.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Client,
    Server,
}

/// What the two proofs of a handshake are about.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Nonces {
    pub(crate) client: Nonce,
    pub(crate) server: Nonce,
}

/// A secret. Only the MAC's state is kept of it.
#[derive(Clone)]
pub(crate) struct Key(Arc<Hmac<Sha256>>);

impl Key {
    /// Text loses the white space and byte-order mark that an editor or `echo` puts around it, since a program may well
    /// have read it from a key file.
    pub(crate) fn new(secret: &[u8]) -> Result<Self> {
        let secret = Some(trimmed(secret)).filter(|text| !text.is_empty()).unwrap_or(secret);
        let key = Hmac::new_from_slice(secret).ok().filter(|_| !secret.is_empty());
        key.map(Arc::new).map(Self).ok_or_else(|| Error::invalid("the key is empty: give it some 32 random bytes"))
    }

    pub(crate) fn from_file(path: &Path) -> Result<Self> {
        let wrong = |cause: &dyn fmt::Display| Error::invalid(format!("cannot use the key file {path:?}: {cause}"));
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_FILE as u64 + 1).read_to_end(&mut bytes));
        if read.map_err(|error| wrong(&error))? > MAX_FILE {
            return Err(wrong(&format_args!("it is over the limit of {MAX_FILE} bytes")));
        }
        Self::new(if trimmed(&bytes).is_empty() { &[] } else { &bytes }).map_err(|error| wrong(&error))
    }

    pub(crate) fn prove(&self, role: Role, nonces: &Nonces) -> Proof {
        self.mac(role, nonces).finalize().into_bytes().into()
    }

    /// Compares in constant time.
    pub(crate) fn verifies(&self, role: Role, nonces: &Nonces, proof: &Proof) -> bool {
        self.mac(role, nonces).verify_slice(proof).is_ok()
    }

    fn mac(&self, role: Role, nonces: &Nonces) -> Hmac<Sha256> {
        let label = match role {
            Role::Client => b"fabricci client",
            Role::Server => b"fabricci server",
        };
        Hmac::clone(&self.0).chain_update(label).chain_update(nonces.client).chain_update(nonces.server)
    }
}

fn trimmed(secret: &[u8]) -> &[u8] {
    str::from_utf8(secret).map_or(secret, |text| text.trim_start_matches('\u{feff}').trim_ascii().as_bytes())
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONCES: Nonces = Nonces { client: [1; 32], server: [2; 32] };

    #[test]
    fn a_proof_holds_only_for_its_key_its_role_and_both_its_nonces() {
        let key = Key::new(b"secret").unwrap();
        let proof = key.prove(Role::Client, &NONCES);
        assert!(key.verifies(Role::Client, &NONCES, &proof));
        assert!(!Key::new(b"Secret").unwrap().verifies(Role::Client, &NONCES, &proof));
        assert!(!key.verifies(Role::Server, &NONCES, &proof));
        assert!(!key.verifies(Role::Client, &Nonces { client: [3; 32], ..NONCES }, &proof));
        assert!(!key.verifies(Role::Client, &Nonces { server: [3; 32], ..NONCES }, &proof));
    }

    #[test]
    fn a_proof_is_the_one_that_another_implementation_computes() {
        let proof = Key::new(b"secret").unwrap().prove(Role::Server, &NONCES);
        let text: String = proof.iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(text, "e9425f076e66be0e42dda9ff2ceb24ba9beaeac3de78e8bf199d867219ed769c");
    }
}
