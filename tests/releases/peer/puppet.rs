//! A client that carries out the test's orders one at a time, and answers each with a line.

use std::time::Duration;

use fabricci::{Access, Attribute, Completion, Endpoint, OwnedEvent, RemoteHandle, Rma};

use super::{REGION_LEN, tell_test};
use crate::support::{message, number_of};

pub const MESSAGE_LEN: usize = 4096;
pub const FLOOD_WRITES: u64 = 50;
pub const SEND_TIMEOUT: Duration = Duration::from_millis(500);

pub fn obey(link: &str, server: &str) {
    let endpoint = Endpoint::builder().linger(Duration::from_millis(500)).bind(link).unwrap();
    let connection = endpoint.connect_blocking(server, b"", Attribute::ReliableOrdered, 0, None).unwrap();
    let (region, mut sent) = (endpoint.allocate(REGION_LEN, Access::ReadWrite).unwrap(), 0);
    for order in std::io::stdin().lines() {
        let mut answer = "done".to_owned();
        match order.unwrap().split(' ').collect::<Vec<_>>()[..] {
            ["shorten", "timeout"] => connection.set_send_timeout(Some(SEND_TIMEOUT)).unwrap(),
            ["send", count] => {
                sent = count.parse().unwrap();
                (0..sent).for_each(|number| connection.send(&message(number, MESSAGE_LEN), number).unwrap());
            }
            ["await", "sends"] => {
                let succeeded = |_: &u64| matches!(endpoint.wait_event(), OwnedEvent::Send { result: Ok(()), .. });
                answer = format!("{} succeeded", (0..sent).filter(succeeded).count());
            }
            ["await", "end"] => answer = await_end(&endpoint),
            ["lend"] => connection.send_blocking(&region.handle().to_bytes()).unwrap(),
            [verb @ ("write" | "refill")] => {
                let OwnedEvent::Recv { data, .. } = endpoint.wait_event() else { panic!("no handle came") };
                let handle = RemoteHandle::from_bytes(&data).unwrap();
                let (rma, wait) = (Rma::new(&region, handle, handle.region_len() as usize), Completion::Blocking);
                let outcome = if verb == "write" { connection.write(rma, wait) } else { connection.read(rma, wait) };
                answer = format!("{outcome:?}");
            }
            ["flood"] => {
                let OwnedEvent::Recv { data, .. } = endpoint.wait_event() else { panic!("no handle came") };
                let rma = Rma::new(&region, RemoteHandle::from_bytes(&data).unwrap(), REGION_LEN).message(b"landed");
                (0..FLOOD_WRITES).for_each(|number| connection.write(rma, number).unwrap());
                connection.send_silent(&message(0, MESSAGE_LEN), 0).unwrap();
                let succeeded = |_: &u64| matches!(endpoint.wait_event(), OwnedEvent::Send { result: Ok(()), .. });
                answer = format!("{} succeeded", (0..FLOOD_WRITES).filter(succeeded).count());
            }
            ["read"] => {
                let OwnedEvent::Recv { data, .. } = endpoint.wait_event() else { panic!("no handle came") };
                let handle = RemoteHandle::from_bytes(&data).unwrap();
                let target = endpoint.allocate(handle.region_len() as usize, Access::Local).unwrap();
                connection.read(Rma::new(&target, handle, target.len()), Completion::Blocking).unwrap();
                answer = format!("message {}", number_of(&target.to_vec().unwrap()));
            }
            ["exit"] => return,
            ref other => panic!("an unknown order: {other:?}"),
        }
        tell_test(&answer);
    }
}

/// Says how many messages came, and then why the connection ended.
fn await_end(endpoint: &Endpoint) -> String {
    let mut count = 0;
    loop {
        match endpoint.wait_event() {
            OwnedEvent::Recv { data, .. } => assert_eq!(number_of(&data), count),
            OwnedEvent::Disconnected { reason, .. } => return format!("{count} messages, {reason:?}"),
            other => panic!("the puppet did not expect {other:?}"),
        }
        count += 1;
    }
}
