//! A release that has no keys meets an endpoint that has one.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use super::*;

/// The first release is the one from before keys.
#[test]
fn a_release_without_keys_is_told_so_in_both_roles() {
    LazyLock::force(&RELEASED_PEERS);
    each_link(|link| {
        let Some(release) = RELEASED_PEERS.first() else { return };
        let endpoint = Endpoint::builder().key("secret").bind(link).unwrap();

        let mut server = start(Some(release), &format!("{link} sleep"));
        endpoint.dial(&server.hear());
        let error = endpoint.connected().unwrap_err();
        assert_is!(&error, Error::Authentication { .. });
        assert_names(&error, "older release");

        let (_ours, theirs) = UnixStream::pair().unwrap();
        let mut client = Command::new(release);
        let ended =
            client.arg(format!("{link} sleep {}", endpoint.uri())).stdin(OwnedFd::from(theirs)).output().unwrap();
        // It panics with the error's debug form, which spells the reason as numbers.
        let reason = format!("Rejected {{ reason: {:?}", b"the server asks for a key, and the client has none");
        assert!(String::from_utf8_lossy(&ended.stderr).contains(&reason), "{ended:?}");
        endpoint.assert_quiet();
    });
}
