//! TLS for ends that share a key. rustls cannot use such a key itself, so the server shows a throw-away public key, and the
//! client takes any. The two then prove the shared key over the session's [binding](crate::key::Binding).

use std::sync::Arc;

use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, PeerIncompatible, ServerConfig, SignatureScheme, WantsVerifier,
};

use crate::error::{Error, Result};

pub(super) fn configure(
    client: ConfigBuilder<ClientConfig, WantsVerifier>,
    server: ConfigBuilder<ServerConfig, WantsVerifier>,
) -> Result<(ClientConfig, ServerConfig)> {
    let key = throw_away_key().ok_or_else(|| Error::System {
        action: "make a key for TLS".into(),
        reason: "the kernel gave no random bytes".into(),
    })?;
    let verifier = AnyPublicKey(client.crypto_provider().signature_verification_algorithms);
    Ok((
        client.dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth(),
        server.with_no_client_auth().with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key.into()))),
    ))
}

fn throw_away_key() -> Option<CertifiedKey> {
    let document = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).ok()?;
    let key = rustls::crypto::ring::sign::any_eddsa_type(&document.as_ref().into()).ok()?;
    Some(CertifiedKey::new(vec![key.public_key()?.to_vec().into()], key))
}

#[derive(Debug)]
struct AnyPublicKey(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyPublicKey {
    fn requires_raw_public_keys(&self) -> bool {
        true
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        public_key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature_with_raw_key(message, &public_key.as_ref().into(), signature, &self.0)
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }
}
