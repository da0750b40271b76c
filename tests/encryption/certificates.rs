//! Endpoints that are known by certificates.

use std::path::PathBuf;
use std::time::SystemTime;

use fabricci::Encryption;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair};

use crate::common::*;
use crate::relay::Relay;
use crate::settings::{SECTION, start_configured};
use crate::support::*;
use crate::wire::assert_further_flows_are_encrypted;

struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: Folder,
    /// The file that its endpoints trust.
    root: PathBuf,
    /// What follows an endpoint's own certificate in its chain.
    intermediates: String,
}

fn authority_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

impl Authority {
    fn new(name: &str) -> Self {
        let issuer = CertifiedIssuer::self_signed(authority_params(name), KeyPair::generate().unwrap()).unwrap();
        let folder = Folder::new();
        Self { root: folder.write("root.pem", issuer.pem()), issuer, folder, intermediates: String::new() }
    }

    fn subordinate(&self) -> Self {
        let issuer = CertifiedIssuer::signed_by(authority_params("branch"), KeyPair::generate().unwrap(), &self.issuer);
        let issuer = issuer.unwrap();
        Self { intermediates: issuer.pem(), issuer, folder: Folder::new(), root: self.root.clone() }
    }

    /// Writes the chain and the private key of an endpoint that has `name` and the loopback address.
    fn issue(&self, name: &str, adjust: impl FnOnce(&mut CertificateParams)) -> [PathBuf; 2] {
        let (mut params, key) =
            (CertificateParams::new([name.into(), "127.0.0.1".into()]).unwrap(), KeyPair::generate().unwrap());
        adjust(&mut params);
        let chain = params.signed_by(&key, &self.issuer).unwrap().pem() + &self.intermediates;
        [
            self.folder.write(&format!("{name}.pem"), chain),
            self.folder.write(&format!("{name}.key"), key.serialize_pem()),
        ]
    }

    fn endpoint_with(&self, name: &str, adjust: impl FnOnce(&mut CertificateParams)) -> Builder {
        let [chain, key] = self.issue(name, adjust);
        Endpoint::builder().certificates(chain, key, &self.root)
    }

    fn endpoint(&self, name: &str) -> Builder {
        self.endpoint_with(name, |_| {})
    }
}

fn by_name(uri: &str) -> String {
    uri.replace("127.0.0.1", "localhost")
}

fn without_address(params: &mut CertificateParams) {
    params.subject_alt_names.truncate(1);
}

#[test]
fn the_request_and_both_connections_name_the_peer() {
    let root = Authority::new("root");
    let branch = root.subordinate();
    let uri = "spiffe://cluster/worker";
    let client =
        branch.endpoint_with("worker", |it| it.subject_alt_names.push(rcgen::SanType::URI(uri.try_into().unwrap())));
    let (client, server) = (client.bind(LOOPBACK).unwrap(), root.endpoint("store").bind(LOOPBACK).unwrap());
    client.connect(server.uri(), b"", Attribute::ReliableOrdered, 0, None).unwrap();
    let request = server.request();
    let identity = request.peer_identity().unwrap().clone();
    assert_eq!(identity.names(), ["worker", uri]);
    assert!(contains(identity.certificate(), uri.as_bytes()));
    request.accept(0);
    let pair = Pair { to_client: server.accepted().unwrap(), to_server: client.connected().unwrap(), client, server };
    assert_eq!(pair.to_client.peer_identity(), Some(&identity));
    assert_eq!(pair.to_server.peer_identity().unwrap().names(), ["store"]);
    assert!(pair.to_server.is_encrypted() && pair.to_client.is_encrypted());
    pair.assert_works();
    pair.assert_rma_works(MIB);
}

#[test]
fn every_flow_checks_the_name_that_was_dialled_and_no_certificate_travels_in_clear() {
    let (root, relay) = (Authority::new("root"), Relay::new());
    let server = root.endpoint_with("localhost", without_address);
    let pair = connect(root.endpoint("the-worker"), server, |uri| by_name(&relay.to(uri)));
    let handshake = relay.state().recordings.concat();
    assert!(!contains(&handshake, b"the-worker") && !contains(&handshake, b"localhost"));
    assert_further_flows_are_encrypted(&pair, &relay);
}

#[test]
fn each_refusal_is_named_to_the_client_and_in_the_servers_log() {
    alone(|_| {
        let (log, root, foreign) = (Log::start(), Authority::new("root"), Authority::new("foreign"));
        let outsider = |name| {
            let [chain, key] = foreign.issue(name, |_| {});
            Endpoint::builder().certificates(chain, key, &root.root)
        };
        let for_servers =
            |it: &mut CertificateParams| it.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let early = |it: &mut CertificateParams| it.not_before = rcgen::date_time_ymd(3000, 1, 1);
        let member = root.endpoint("member");
        for (client, server, error, logged) in [
            (&outsider("a"), &member, "refused our certificate: it is not from", "the peer's certificate is not from"),
            (&member, &outsider("b"), "the peer's certificate is not from", "refused our certificate: it is not from"),
            (
                &member,
                &root.endpoint_with("c", without_address),
                "lacks the name 127.0.0.1",
                "lacks the name that the peer",
            ),
            (&root.endpoint_with("d", for_servers), &member, "must have clientAuth", "extended key usage"),
            (&root.endpoint_with("e", early), &member, "not yet valid", "check the clocks"),
            (&keyed(), &member, "asks for a certificate", "asks for a certificate"),
            (&member, &Endpoint::builder(), "the server has none", "the server has none"),
            (&member.clone().key("one"), &member.clone().key("other"), "keys differ", "keys differ"),
        ] {
            let server = server.clone().bind(LOOPBACK).unwrap();
            assert_refused(client.clone(), server.uri(), error);
            log.await_text(logged);
            assert!(server.get_event().is_none());
        }
        let server = member.clone().bind(LOOPBACK).unwrap();
        let cause = "lacks the name localhost, which we dialled: it has member, 127.0.0.1";
        assert_refused(member.clone(), &by_name(server.uri()), cause);
        let nameless = root.endpoint_with("f", |it| it.subject_alt_names.clear()).bind(LOOPBACK).unwrap();
        assert_refused(member, nameless.uri(), "it has no DNS name or IP address");
    });
}

#[test]
fn a_certificate_that_expires_stops_new_connections_and_the_next_open() {
    let root = Authority::new("root");
    let end = SystemTime::now() + ms(2000);
    let brief = root.endpoint_with("brief", |params| params.not_after = end.into());
    let pair = connect(root.endpoint("member"), brief.clone(), str::to_owned);
    eventually("the certificate has expired", || SystemTime::now() > end + ms(1000));
    assert_refused(root.endpoint("late"), pair.server.uri(), "the peer's certificate expired");
    pair.server.connect(pair.client.uri(), b"", Attribute::ReliableOrdered, 0, None).unwrap();
    assert_names(&pair.server.connected().unwrap_err(), "refused our certificate: by the peer's clock it has expired");
    assert_names(&brief.bind(LOOPBACK).unwrap_err(), "brief.pem\": its first certificate expired");
    pair.assert_works();
}

#[test]
fn a_file_that_cannot_be_used_is_named_with_the_cause() {
    let root = Authority::new("root");
    let ([chain, key], [_, other_key]) = (root.issue("one", |_| {}), root.issue("other", |_| {}));
    let key_text = std::fs::read_to_string(&key).unwrap();
    let cut = root.folder.write("cut", &key_text[..100]);
    let locked = root.folder.write("locked", key_text.replace("PRIVATE", "ENCRYPTED PRIVATE"));
    let headers = "KEY-----\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-256-CBC,00112233445566778899AABBCCDDEEFF\n";
    let traditional = root.folder.write("traditional", key_text.replacen("KEY-----", headers, 1));
    let root_key = root.folder.write("root.key", root.issuer.key().serialize_pem());
    let (absent, endless) = (PathBuf::from("/no/such/file"), PathBuf::from("/dev/zero"));
    for (files, cause) in [
        ([&absent, &key, &root.root], "certificate chain file \"/no/such/file\": No such file"),
        ([&chain, &absent, &root.root], "private key file \"/no/such/file\": No such file"),
        ([&chain, &key, &endless], "authorities file \"/dev/zero\": it is over the limit"),
        ([&key, &chain, &root.root], "one.key\": it has no certificate"),
        ([&chain, &chain, &root.root], "one.pem\": it has no private key"),
        ([&chain, &cut, &root.root], "damaged or cut short"),
        ([&chain, &locked, &root.root], "needs a password"),
        ([&chain, &traditional, &root.root], "needs a password"),
        ([&chain, &other_key, &root.root], "it is not the key of the first certificate"),
        ([&root.root, &root_key, &root.root], "is an authority's own"),
    ] {
        assert_names(
            &Endpoint::builder().certificates(files[0], files[1], files[2]).bind(LOOPBACK).unwrap_err(),
            cause,
        );
    }
    assert_names(&root.endpoint("a").encryption(Encryption::Off).bind(LOOPBACK).unwrap_err(), "need encryption");
    assert_names(&root.endpoint("b").also_listen("sock://127.0.0.1:0").bind(LOOPBACK).unwrap_err(), "admit anybody");
}

#[test]
fn one_file_as_windows_saves_it_may_hold_the_chain_and_the_key() {
    let root = Authority::new("root");
    let text = root.issue("both", |_| {}).map(|path| std::fs::read_to_string(path).unwrap()).concat();
    let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for bytes in [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        let both = root.folder.write("both", bytes);
        connect(Endpoint::builder().certificates(&both, &both, &root.root), root.endpoint("store"), str::to_owned);
    }
}

#[test]
fn the_configuration_file_gives_certificates_and_then_peers_of_this_host_use_tcp() {
    let root = Authority::new("root");
    root.issue("store", |_| {});
    let lines =
        "certificate_chain = store.pem\nprivate_key = store.key\nauthorities = root.pem\n[local]\ntransport = sm";
    let echo = start_configured("CCI_CONFIG", &root.folder.write("cci.ini", format!("{SECTION}{lines}")));
    let client = root.endpoint("worker").same_host(true).bind(LOOPBACK).unwrap();
    assert_eq!(client.reach(&echo.uri).peer_identity().unwrap().names(), ["store"]);
}
