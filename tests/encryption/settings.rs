//! Keys and the choice of encryption: in the builder, the configuration file and the environment.

use fabricci::Encryption;

use crate::assert_is;
use crate::common::*;
use crate::support::*;

#[test]
fn encryption_at_one_end_only_is_named_at_both() {
    alone(|_| {
        let log = Log::start();
        let off = || keyed().encryption(Encryption::Off);
        for (client, server, cause) in [
            (off(), keyed(), "the client has none or has encryption off"),
            (keyed(), off(), "the server has none or has encryption off"),
            (Endpoint::builder(), keyed(), "the server asks for a key"),
            (keyed(), Endpoint::builder(), "the client has a key"),
            (keyed().key("another"), keyed(), "the two ends' keys differ"),
        ] {
            let server = server.bind(LOOPBACK).unwrap();
            assert_refused(client, server.uri(), cause);
            log.await_text(cause);
            assert_eq!(server.counters().unwrap().requests_rejected, 1);
            server.assert_quiet();
        }
        assert!(!log.text().contains(SECRET));
    });
}

#[test]
fn each_step_of_a_change_of_keys_talks_to_the_next_and_the_old_key_then_fails() {
    let with = |key| Endpoint::builder().key(key);
    let steps = [with("old"), with("old").second_key("new"), with("new").second_key("old"), with("new")];
    for link in [LOOPBACK, "sm://"] {
        for (one, other) in
            steps.iter().zip(&steps[1..]).flat_map(|(one, next)| [(one, next), (next, one), (next, next)])
        {
            Pair::with(link, one.clone(), other.clone(), Attribute::ReliableOrdered).assert_works();
        }
    }
    let [during, after] = [2, 3].map(|step| steps[step].clone().bind(LOOPBACK).unwrap());
    assert_refused(with("third"), during.uri(), "keys differ");
    assert_refused(steps[1].clone(), after.uri(), "keys differ");
}

#[test]
fn settings_that_would_protect_less_than_they_say_do_not_open() {
    let required = || keyed().encryption(Encryption::Required);
    for uri in ["sock://127.0.0.1:0", "verbs://127.0.0.1:0", "ofi://tcp/127.0.0.1:0"] {
        assert_names(&required().bind(uri).unwrap_err(), "cannot encrypt");
        assert_names(&required().also_listen(uri).bind(LOOPBACK).unwrap_err(), "cannot encrypt");
    }
    assert_names(&Endpoint::builder().encryption(Encryption::Required).bind(LOOPBACK).unwrap_err(), "needs a key");
    assert_names(&Endpoint::builder().second_key(SECRET).bind(LOOPBACK).unwrap_err(), "no first");
    assert_names(&keyed().second_key_file("/no/such/key").bind(LOOPBACK).unwrap_err(), "/no/such/key");
    assert_names(&"yes".parse::<Encryption>().unwrap_err(), "use where_possible, required or off");

    let local = Pair::with("sm://", required(), required(), Attribute::ReliableOrdered);
    assert!(!local.to_server.is_encrypted());
}

#[test]
fn a_key_on_a_link_that_cannot_encrypt_warns_unless_encryption_is_off() {
    alone(|_| {
        if let Err(error) = fabricci::libfabric() {
            return skip(&error.to_string());
        }
        let (log, link) = (Log::start(), "sock://127.0.0.1:0");
        keyed().encryption(Encryption::Off).bind(link).unwrap();
        assert!(!log.text().contains("cannot encrypt"));
        assert!(!Pair::with(link, keyed(), keyed(), Attribute::ReliableOrdered).to_server.is_encrypted());
        log.await_text("sock cannot encrypt");
    });
}

/// Starts a server that has no settings of its own, with one variable set. It reports the error if it cannot open.
pub fn start_configured(variable: &str, value: &std::path::Path) -> Echo {
    let role = |variable: &str| match if variable == "CCI_CONFIG" { Endpoint::new() } else { Endpoint::bind(LOOPBACK) }
    {
        Ok(endpoint) => serve(&endpoint),
        Err(error) => Parent::tell(&error.to_string()),
    };
    Echo::from(Process::spawn_with(variable, role, |command| command.env(variable, value)))
}

pub const SECTION: &str = "[store]\ntransport = tcp\nip = 127.0.0.1\n";

#[track_caller]
fn is_encrypted(client: Builder, uri: &str) -> bool {
    client.bind(LOOPBACK).unwrap().reach(uri).is_encrypted()
}

#[test]
fn the_configuration_file_has_the_second_key_and_the_choice_of_encryption() {
    let folder = Folder::new();
    folder.write("key", "another\n");
    folder.write("second", SECRET);
    let start = |lines: &str| start_configured("CCI_CONFIG", &folder.write("cci.ini", format!("{SECTION}{lines}")));
    assert!(is_encrypted(keyed(), &start("key_file = key\nsecond_key_file = second\nEncryption = Required").uri));
    assert!(!is_encrypted(keyed().encryption(Encryption::Off), &start("key_file = second\nencryption = off").uri));
    for (lines, cause) in [
        ("encryption = 1", "write where_possible, required or off"),
        ("encryption = required", "needs a key or certificates"),
        ("key_file = key\nsecond-key-file = second\nencryption = required", "write second_key_file"),
        ("key_file = key\nsecond_key_file = absent", "section [store]: cannot use the key file"),
        ("certificate_chain = a\nprivate_key = b", "certificates need three keys"),
        ("certificates = a b c\nencryption = required", "certificates need three keys"),
    ] {
        assert_is!(&start(lines).uri, error if error.contains(cause));
    }
}

#[test]
fn the_environment_gives_a_key_to_a_program_that_sets_none() {
    let folder = Folder::new();
    let echo = start_configured("CCI_KEY_FILE", &folder.write("key", SECRET));
    assert!(is_encrypted(keyed(), &echo.uri));
    assert_refused(Endpoint::builder(), &echo.uri, "the server asks for a key");
    assert_is!(&start_configured("CCI_KEY_FILE", "/no/such/key".as_ref()).uri, error if error.starts_with("CCI_KEY_FILE: "));
}
