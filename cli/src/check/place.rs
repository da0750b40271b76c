//! Where a worker opens its endpoint, and how the other host reaches it.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Place {
    At(String),
    /// Wherever this peer can be reached from.
    Facing(String),
}

/// The address of worker `index` on the device of `uri`. Workers that share one are each given a free address there.
pub fn beside(uri: &str, index: usize) -> String {
    let uri = tidy(uri);
    match split_port(uri) {
        _ if socket_file(uri).is_some() => format!("{uri}.{}", index + 1),
        Some((start, _)) => format!("{start}:0"),
        // These two have an endpoint's name where the others have a device's.
        None => ["sm://", "ofi://shm/"].into_iter().find(|start| after(uri, start).is_some()).unwrap_or(uri).into(),
    }
}

/// How to reach the responder `index` of `server`, which knows itself as `uri`. A server on all interfaces may name a host
/// that the client cannot reach, and the directory of a socket file may have another path here.
pub fn by_way_of(server: &str, index: usize, uri: &str) -> String {
    match (split_port(tidy(server)), split_port(uri)) {
        _ if socket_file(tidy(server)).is_some() => beside(server, index),
        (Some((start, _)), Some((_, port))) => format!("{start}:{port}"),
        _ => uri.into(),
    }
}

/// The path in an `ipc` URI.
pub fn socket_file(uri: &str) -> Option<&str> {
    after(uri, "ipc://")
}

/// The provider and the address in an `ofi` URI.
pub fn provider_and_address(uri: &str) -> Option<(&str, &str)> {
    after(tidy(uri), "ofi://").map(|rest| rest.split_once('/').unwrap_or((rest, "")))
}

fn tidy(uri: &str) -> &str {
    uri.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

fn after<'a>(uri: &'a str, start: &str) -> Option<&'a str> {
    uri.split_at_checked(start.len()).filter(|(found, _)| found.eq_ignore_ascii_case(start)).map(|(_, rest)| rest)
}

fn split_port(uri: &str) -> Option<(&str, u16)> {
    let (start, port) = uri.trim_end_matches('/').rsplit_once(':').filter(|_| after(uri, "sm://").is_none())?;
    Some((start, port.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_stay_on_the_device_that_was_named() {
        for (uri, expected) in [
            (" TCP://[::1]:5555/\n", "TCP://[::1]:0"),
            ("sm://job:1", "sm://"),
            ("ipc:///run/a:1", "ipc:///run/a:1.3"),
            ("ofi://tcp;ofi_rxm/host:1", "ofi://tcp;ofi_rxm/host:0"),
            ("ofi://cxi/cxi1", "ofi://cxi/cxi1"),
            ("ofi://shm/name", "ofi://shm/"),
        ] {
            assert_eq!(beside(uri, 2), expected);
        }
    }

    #[test]
    fn a_responder_is_reached_the_way_that_its_server_was() {
        assert_eq!(by_way_of("tcp://fast:5555", 0, "tcp://192.0.2.1:7"), "tcp://fast:7");
        assert_eq!(by_way_of("ipc:///here/s", 0, "ipc:///there/s.1"), "ipc:///here/s.1");
        assert_eq!(by_way_of("sm://a:1", 0, "sm://b:2"), "sm://b:2");
    }
}
