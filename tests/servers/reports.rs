//! Counters and debug output say nothing that they should not.

use crate::support::*;

#[test]
fn refused_rma_is_not_counted_as_bytes_moved() {
    each_link(|link| {
        let pair = Pair::new(link);
        for (local, remote) in Kind::pairs() {
            let ours = Memory::new(&pair.client, local, MIB, Access::Local);
            let theirs = Memory::new(&pair.server, remote, MIB, Access::Local);
            let (rma, refused) = (Rma::new(&ours, theirs.handle(), MIB), Err(Error::Rma(RmaFault::Access)));
            assert_eq!(pair.to_server.write(rma, Completion::Blocking), refused);
            assert_eq!(pair.to_server.read(rma, Completion::Blocking), refused);
        }
        for counters in [pair.to_server.counters().unwrap(), pair.client.counters().unwrap()] {
            assert_eq!((counters.bytes_written, counters.bytes_read), (0, 0));
        }
    });
}

#[test]
fn the_debug_form_of_a_request_leaves_its_payload_out() {
    each_link(|link| {
        let (client, server) = (Endpoint::bind(link).unwrap(), Endpoint::bind(link).unwrap());
        client.connect(server.uri(), b"hunter2", Attribute::ReliableOrdered, 0, None).unwrap();
        let event = server.event();
        let owned = format!("{event:?}");
        for text in [owned, event.lend(|event| format!("{event:?}"))] {
            assert!(text.contains("ConnectRequest") && text.contains(client.uri()), "{text}");
            assert!(!text.contains("hunter2") && !text.contains("104, 117, 110"), "{text}");
        }
    });
}
