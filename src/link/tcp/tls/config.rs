//! An endpoint's TLS settings, which all its sockets share.

use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::{self, cipher_suite, kx_group};
use rustls::server::NoServerSessionStorage;
use rustls::version::TLS13;
use rustls::{ClientConfig, ServerConfig};

use super::{certificates, raw_key};
use crate::encryption::CertificateFiles;
use crate::error::Result;
use crate::link::tcp::greeting::Protection;

pub(crate) struct Tls {
    pub(super) protection: Protection,
    pub(super) client: Arc<ClientConfig>,
    pub(super) server: Arc<ServerConfig>,
}

impl Tls {
    /// With no certificates, TLS says nothing of who the peer is, and the key's proofs must follow.
    pub(crate) fn new(certificates: Option<&CertificateFiles>) -> Result<Arc<Self>> {
        // AES-128 is a tenth faster than AES-256, and the cipher is half of the cost of a bulk transfer.
        let cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
        // The handshake is three times slower on P-384, which a stranger could otherwise choose.
        let kx_groups = vec![kx_group::X25519];
        #[allow(deprecated, reason = "only for want of a post-quantum key exchange: docs/architecture.md weighs that")]
        let provider = Arc::new(CryptoProvider { cipher_suites, kx_groups, ..ring::default_provider() });
        let usable = "the provider has a TLS 1.3 suite";
        let client =
            ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&[&TLS13]).expect(usable);
        let server = ServerConfig::builder_with_provider(provider).with_protocol_versions(&[&TLS13]).expect(usable);
        let (protection, (mut client, mut server)) = match certificates {
            Some(files) => (Protection::Certificates, certificates::configure(client, server, files)?),
            None => (Protection::Key, raw_key::configure(client, server)?),
        };
        // A server has one certificate, so its name need not cross the network in clear.
        client.enable_sni = false;
        client.resumption = Resumption::disabled();
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        Ok(Arc::new(Self { protection, client: client.into(), server: server.into() }))
    }
}
