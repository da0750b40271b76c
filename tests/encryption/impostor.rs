//! Peers that speak TLS and have no key: a relay that ends it on both sides, a client and a server.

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
use crate::strangers::{first_bytes, stranger};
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

/// Ends the handshake as `session`. Returns the greeting that belongs inside TLS.
fn shake_hands(session: &mut Connection, socket: &mut TcpStream, greeting: &[u8]) -> Vec<u8> {
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.write_all(greeting).unwrap();
    socket.read_exact(&mut [0; GREETING_LEN]).unwrap();
    while session.is_handshaking() || session.wants_write() {
        session.complete_io(socket).unwrap();
    }
    [&greeting[..FEATURES_AT], &[0; GREETING_LEN - FEATURES_AT]].concat()
}

/// Sends 20 key updates before each byte of `text`. rustls by itself allows 32 in a row.
fn send_key_updates(session: &mut Connection, socket: &mut TcpStream, text: &[u8]) {
    let mut bytes = Vec::new();
    for byte in text.chunks(1) {
        for _ in 0..20 {
            match session {
                Connection::Client(client) => client.refresh_traffic_keys().unwrap(),
                Connection::Server(server) => server.refresh_traffic_keys().unwrap(),
            }
        }
        session.writer().write_all(byte).unwrap();
        while session.write_tls(&mut bytes).unwrap() != 0 {}
    }
    socket.write_all(&bytes).unwrap();
}

#[test]
fn a_client_that_floods_key_updates_is_dropped() {
    alone(|_| {
        let (log, pair, [_, mut session]) = (Log::start(), connect(keyed(), keyed(), str::to_owned), sessions());
        let mut socket = stranger(pair.server.uri(), &[]);
        let text = shake_hands(&mut session, &mut socket, &first_bytes()[..GREETING_LEN]);
        send_key_updates(&mut session, &mut socket, &text);
        log.await_text("records that hold no data");
        pair.assert_works();
    });
}

#[test]
fn a_server_that_floods_key_updates_is_dropped() {
    let (listener, [mut session, _]) = (TcpListener::bind("127.0.0.1:0").unwrap(), sessions());
    let uri = format!("tcp://{}", listener.local_addr().unwrap());
    let server = thread::spawn(move || {
        let mut socket = listener.accept().unwrap().0;
        let text = shake_hands(&mut session, &mut socket, &first_bytes()[..GREETING_LEN]);
        send_key_updates(&mut session, &mut socket, &text);
        socket
    });
    assert_refused(keyed(), &uri, "records that hold no data");
    server.join().unwrap();
}

#[test]
fn a_socket_whose_turn_ends_on_little_plain_text_is_read_to_its_end() {
    alone(|_| {
        let (log, server, [_, mut session]) = (Log::start(), keyed().bind(LOOPBACK).unwrap(), sessions());
        let (mut socket, mut bytes) = (stranger(server.uri(), &[]), Vec::new());
        let text = shake_hands(&mut session, &mut socket, &first_bytes()[..GREETING_LEN]);
        // The header of a frame of 60,000 bytes, and half of those. Each byte takes 23 on the wire.
        let header = (60_000u64 << 12 | 1).to_le_bytes();
        for byte in [&text[..], &header, &[0; 30_000]].concat().chunks(1) {
            session.writer().write_all(byte).unwrap();
            session.write_tls(&mut bytes).unwrap();
        }
        *bytes.last_mut().unwrap() ^= 1;
        socket.write_all(&bytes).unwrap();
        log.await_text("encrypted bytes were changed");
    });
}

#[test]
fn a_client_that_is_dropped_during_the_handshake_is_told_so() {
    for ends_tls in [false, true] {
        let (listener, client) = (TcpListener::bind("127.0.0.1:0").unwrap(), keyed().bind(LOOPBACK).unwrap());
        let uri = format!("tcp://{}", listener.local_addr().unwrap());
        client.connect(&uri, b"", Attribute::ReliableOrdered, 0, None).unwrap();
        let (mut socket, hello, [mut session, _]) = (listener.accept().unwrap().0, first_bytes(), sessions());
        match ends_tls {
            true => _ = shake_hands(&mut session, &mut socket, &hello[..GREETING_LEN]),
            false => socket.write_all(&hello[..GREETING_LEN]).unwrap(),
        }
        socket.shutdown(std::net::Shutdown::Write).unwrap();
        assert_names(&client.connected().unwrap_err(), "closed the connection during the TLS handshake");
    }
}
