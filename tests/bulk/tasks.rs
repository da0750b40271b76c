//! The same under tokio.

use std::io::IoSlice;

use crate::support::*;
use crate::{is_all, pair_taking, shuffled};

fn block_on(test: impl Future<Output = ()>) {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test);
}

#[test]
fn long_messages_are_fed_in_order_and_wait_for_room() {
    each_link(|link| {
        let pair = pair_taking(link, 6 * MIB);
        let (mut inbox, connection) = (pair.to_client.inbox().unwrap(), &pair.to_server);
        let len = |number: u64| [100, 6 * MIB, 70_000, 6 * MIB, 6 * MIB][number as usize % 5];
        let feed = async {
            for number in 0..20 {
                let data = message(number, len(number));
                match number % 4 {
                    0 => connection.feed(&data).await,
                    1 => connection.feed_bytes(data.into()).await,
                    2 => connection.feed_vectored(&[&data[..9], &data[9..]].map(IoSlice::new)).await,
                    _ => connection.send_async(&data).await,
                }
                .unwrap();
            }
            connection.flush().await.unwrap();
        };
        let read = async {
            for number in 0..20 {
                let data = inbox.recv_async().await.unwrap().unwrap();
                assert_eq!((number_of(&data), data.len()), (number, len(number)));
            }
        };
        block_on(async { _ = tokio::join!(feed, read) });
    });
}

#[test]
fn pages_are_awaited_and_a_vector_is_safe_after_its_future_was_dropped() {
    each_link(|link| {
        let (pair, pages) = (Pair::new(link), shuffled(4096, 1));
        let (pool, ours) = (pair.server.allocate(16 * MIB, Access::Local).unwrap(), vec![1; 16 * MIB]);
        let window = pool.window(&pair.to_client, Access::ReadWrite, [MIB..16 * MIB, 0..MIB]).unwrap();
        let ours = pair.client.adopt(ours, Access::Local).unwrap();
        block_on(async {
            let rma = Rma::pages(&ours, window.handle(), 4096, &pages, &pages);
            pair.to_server.write_async(rma).await.unwrap();
            assert!(is_all(&pool.to_vec().unwrap(), 1));
            tokio::select! {
                biased;
                _ = pair.to_server.read_async(rma) => panic!("one poll moved it all"),
                () = async {} => {}
            }
            let mut vector = ours.into_vec().unwrap();
            vector.fill(2);
            pair.to_server.send_async(b"after the read").await.unwrap();
            assert!(is_all(&vector, 2));
        });
    });
}
