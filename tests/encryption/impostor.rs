//! A relay that ends TLS on both sides, and has no key.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, Connection, DigitallySignedStruct, ServerConfig, SignatureScheme};

use crate::common::*;
use crate::relay::Relay;
use crate::support::*;
use crate::wire::write_until;

struct Impostor {
    uri: String,
    /// The plain text from the client, for each socket that has ended.
    seen: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Impostor {
    fn before(server: &str) -> Self {
        let (listener, server) = (TcpListener::bind("127.0.0.1:0").unwrap(), tcp_address(server).unwrap().to_owned());
        let impostor = Self { uri: format!("tcp://{}", listener.local_addr().unwrap()), seen: Arc::default() };
        let all = impostor.seen.clone();
        thread::spawn(move || {
            for near in listener.incoming() {
                let (sockets, all) = ([near.unwrap(), TcpStream::connect(&server).unwrap()], all.clone());
                thread::spawn(move || {
                    let mut seen = Vec::new();
                    intercept(sockets, &mut seen).unwrap_err();
                    all.lock().unwrap().push(seen);
                });
            }
        });
        impostor
    }

    fn seen(&self) -> Vec<Vec<u8>> {
        self.seen.lock().unwrap().clone()
    }
}

/// Passes the greetings on as they are, and then the plain text of two sessions, until either socket ends.
fn intercept(mut sockets: [TcpStream; 2], seen: &mut Vec<u8>) -> io::Result<()> {
    for from in [0, 1] {
        let mut greeting = [0; GREETING_LEN];
        sockets[from].read_exact(&mut greeting)?;
        sockets[1 - from].write_all(&greeting)?;
        sockets[from].set_read_timeout(Some(ms(1)))?;
    }
    let mut sessions = sessions();
    for from in [0, 1].into_iter().cycle() {
        sessions[from].write_tls(&mut sockets[from])?;
        match sessions[from].read_tls(&mut sockets[from]) {
            Ok(0) => break,
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => break,
            _ => {}
        }
        let mut plain = vec![0; sessions[from].process_new_packets().unwrap().plaintext_bytes_to_read()];
        sessions[from].reader().read_exact(&mut plain)?;
        sessions[1 - from].writer().write_all(&plain)?;
        if from == 0 {
            seen.extend(plain);
        }
    }
    Err(io::ErrorKind::UnexpectedEof.into())
}

/// One towards the client, and one towards the server.
fn sessions() -> [Connection; 2] {
    let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
    let key = rustls::crypto::ring::sign::any_eddsa_type(&pair.serialize_der().into()).unwrap();
    let key = CertifiedKey::new(vec![key.public_key().unwrap().to_vec().into()], key);
    let resolver = Arc::new(AlwaysResolvesServerRawPublicKeys::new(key.into()));
    #[allow(deprecated, reason = "it is the library's own provider")]
    let (server, client) = (ServerConfig::builder(), ClientConfig::builder());
    let server = server.with_no_client_auth().with_cert_resolver(resolver);
    let client = client.dangerous().with_custom_certificate_verifier(Arc::new(Trusting));
    let client = rustls::ClientConnection::new(client.with_no_client_auth().into(), "server".try_into().unwrap());
    [rustls::ServerConnection::new(server.into()).unwrap().into(), client.unwrap().into()]
}

#[derive(Debug)]
struct Trusting;

impl ServerCertVerifier for Trusting {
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
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        unreachable!("the server speaks only TLS 1.3")
    }
}

/// The lengths inside TLS of the greeting, of a frame with a nonce or a proof, and of the frame that joins a flow.
const KEY_FRAME_LEN: usize = 48;
const JOIN_FRAME_LEN: usize = 28;

#[test]
fn the_proofs_do_not_pass_through_a_relay_that_ends_tls() {
    let server = keyed().bind(LOOPBACK).unwrap();
    let impostor = Impostor::before(server.uri());
    assert_refused(keyed(), &impostor.uri, "keys differ");
    server.assert_quiet();
    eventually("the client has gone", || !impostor.seen().is_empty());
    assert_eq!(impostor.seen()[0].len(), GREETING_LEN + 2 * KEY_FRAME_LEN);
}

#[test]
fn a_further_flow_does_not_join_through_a_relay_that_ends_tls() {
    let (relay, mut impostor) = (Relay::new(), None);
    let pair = connect(keyed(), keyed(), |uri| {
        relay.state().detour = Some(impostor.insert(Impostor::before(uri)).uri.clone());
        relay.to(uri)
    });
    let impostor = impostor.unwrap();
    write_until(&pair, &relay, || impostor.seen().len() >= 3);
    assert!(impostor.seen().iter().all(|seen| seen.len() == GREETING_LEN + JOIN_FRAME_LEN));
    pair.assert_works();
}
