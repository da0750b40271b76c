//! The addresses of the workers. The supervisor must not load libfabric, so these go by the text of a URI alone.

use crate::common::uri::{numbered, socket_file, split, with_free_port, with_host_of};

/// A free address for worker `index`, on the device of `uri`.
pub fn beside(uri: &str, index: usize) -> String {
    let (prefix, address) = split(uri);
    with_free_port(uri).unwrap_or_else(|| match prefix.to_ascii_lowercase().as_str() {
        "ipc://" => numbered(uri, index),
        // In these two the address is an endpoint's name. In the others it is a device's.
        "sm://" | "ofi://shm/" => prefix,
        _ => prefix + address,
    })
}

/// How the client reaches responder `index` of `server`, whose own name for it is `uri`. The directory of a socket file
/// may have another path on the client.
pub fn reach_responder(server: &str, index: usize, uri: &str) -> String {
    if socket_file(server).is_some() { numbered(server, index) } else { with_host_of(server, uri) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_stay_on_the_device_that_was_named() {
        for (uri, expected) in [
            (" TCP://[::1]:5555/\n", "tcp://[::1]:0"),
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
        assert_eq!(reach_responder("tcp://fast:5555", 0, "tcp://192.0.2.1:7"), "tcp://fast:7");
        assert_eq!(reach_responder("ipc:///here/s", 0, "ipc:///there/s.1"), "ipc:///here/s.1");
        assert_eq!(reach_responder("sm://a:1", 0, "sm://b:2"), "sm://b:2");
    }
}
