//! The shared secret, and the proofs with which two ends show each other that they hold it.
//!
//! A proof is an HMAC-SHA-256 of its maker's role, both ends' nonces, and the channel's binding if it is encrypted. The
//! nonces make a recorded proof useless, and the role keeps one end's proof from being sent back as the other's. The binding
//! keeps a relay from passing a proof from one channel to another.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use zeroize::Zeroizing;

use crate::error::{Error, Result};

/// Far above any real key.
const MAX_FILE: usize = 4096;

/// Random bytes that one end picks for one handshake.
pub(crate) type Nonce = [u8; 32];
pub(crate) type Proof = [u8; 32];
/// A value that the two ends of one TLS session share, and that no other session has.
pub(crate) type Binding = [u8; 32];

/// Which end makes a proof.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Client,
    Server,
}

/// What the two proofs of a handshake are about.
#[derive(Clone, Copy)]
pub(crate) struct Challenge {
    pub(crate) client: Nonce,
    pub(crate) server: Nonce,
    pub(crate) binding: Option<Binding>,
}

/// A secret. Only the MAC's state is kept of it, which is wiped when the last copy is dropped.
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
        let file = SecretFile { holds: "key", path };
        let bytes = file.read(MAX_FILE)?;
        Self::new(if trimmed(&bytes).is_empty() { &[] } else { &bytes }).map_err(|error| file.error(error))
    }

    pub(crate) fn prove(&self, role: Role, challenge: &Challenge) -> Proof {
        self.mac(role, challenge).finalize().into_bytes().into()
    }

    /// Compares in constant time.
    pub(crate) fn verifies(&self, role: Role, challenge: &Challenge, proof: &Proof) -> bool {
        self.mac(role, challenge).verify_slice(proof).is_ok()
    }

    fn mac(&self, role: Role, Challenge { client, server, binding }: &Challenge) -> Hmac<Sha256> {
        let label = match role {
            Role::Client => b"fabricci client",
            Role::Server => b"fabricci server",
        };
        let mac = Hmac::clone(&self.0).chain_update(label).chain_update(client).chain_update(server);
        binding.iter().fold(mac, Mac::chain_update)
    }
}

/// What to show on an encrypted channel in place of a random `secret` that its peer should know too. It is of no use on any
/// other channel.
pub(crate) fn bound_to_channel(secret: &[u8; 16], binding: &Binding) -> [u8; 16] {
    let mac = Hmac::<Sha256>::new_from_slice(secret).expect("HMAC takes a key of any length");
    let tag = mac.chain_update(b"fabricci flow").chain_update(binding).finalize().into_bytes();
    *tag.first_chunk().expect("a tag has 32 bytes")
}

#[derive(Clone, Copy)]
pub(crate) struct SecretFile<'a> {
    /// What errors call it.
    pub(crate) holds: &'static str,
    pub(crate) path: &'a Path,
}

impl SecretFile<'_> {
    pub(crate) fn error(self, cause: impl fmt::Display) -> Error {
        Error::invalid(format!("cannot use the {} file {:?}: {cause}", self.holds, self.path))
    }

    /// Reads it into memory that is wiped when dropped. `limit` ends the read if the path names something endless, such as
    /// `/dev/urandom`.
    pub(crate) fn read(self, limit: usize) -> Result<Zeroizing<Vec<u8>>> {
        // A vector that grew would leave copies behind.
        let mut bytes = Zeroizing::new(Vec::with_capacity(limit + 1));
        let read = File::open(self.path).and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes));
        match read.map_err(|error| Error::os(format!("read the {} file {:?}", self.holds, self.path), error)) {
            Ok(len) if len > limit => Err(self.error(format_args!("it is over the limit of {limit} bytes"))),
            Ok(_) => Ok(bytes),
            Err(Error::System { reason, .. }) => Err(self.error(reason)),
            Err(exhausted) => Err(exhausted),
        }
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

    const CLEAR: Challenge = Challenge { client: [1; 32], server: [2; 32], binding: None };
    const BOUND: Challenge = Challenge { binding: Some([4; 32]), ..CLEAR };

    #[test]
    fn a_proof_holds_only_for_its_key_its_role_its_nonces_and_its_channel() {
        let key = Key::new(b"secret").unwrap();
        let proof = key.prove(Role::Client, &BOUND);
        assert!(key.verifies(Role::Client, &BOUND, &proof));
        assert!(!Key::new(b"Secret").unwrap().verifies(Role::Client, &BOUND, &proof));
        assert!(!key.verifies(Role::Server, &BOUND, &proof));
        assert!(!key.verifies(Role::Client, &Challenge { client: [3; 32], ..BOUND }, &proof));
        assert!(!key.verifies(Role::Client, &Challenge { server: [3; 32], ..BOUND }, &proof));
        assert!(!key.verifies(Role::Client, &Challenge { binding: Some([3; 32]), ..BOUND }, &proof));
        assert!(!key.verifies(Role::Client, &CLEAR, &proof));
    }

    #[test]
    fn a_proof_is_the_one_that_another_implementation_computes() {
        let text = |challenge| -> String {
            let proof = Key::new(b"secret").unwrap().prove(Role::Server, challenge);
            proof.iter().map(|byte| format!("{byte:02x}")).collect()
        };
        assert_eq!(text(&CLEAR), "e9425f076e66be0e42dda9ff2ceb24ba9beaeac3de78e8bf199d867219ed769c");
        assert_eq!(text(&BOUND), "0ee8788ac8333445fe0f3b1ac416758f77d0b15f1060e8885c54a635ed5cc8a6");
    }
}
