//! Byte streams, and a connection's sink.

mod support;

use std::io::{ErrorKind, IoSlice};
use std::sync::Arc;

use fabricci::stream::{Listener, Stream};
use fabricci::{Bytes, Inbox};
use futures_util::{FutureExt, SinkExt, StreamExt, TryStreamExt};
use support::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime;
use tokio::time::timeout;

fn run<T>(mut runtime: runtime::Builder, test: impl Future<Output = T>) -> T {
    runtime
        .enable_all()
        .build()
        .unwrap()
        .block_on(async { timeout(3 * PATIENCE * slowdown(), test).await.expect("it hung") })
}

fn on_each_runtime(test: impl AsyncFn()) {
    run(runtime::Builder::new_current_thread(), test());
    run(runtime::Builder::new_multi_thread(), test());
}

async fn pair(link: &str) -> (Stream, Stream) {
    let listener = Listener::bind(link).unwrap();
    (Stream::connect(listener.uri()).await.unwrap(), listener.accept().await.unwrap())
}

async fn pair_with(builder: Builder, link: &str) -> (Stream, Stream) {
    let listener = Listener::from(builder.clone().bind(link).unwrap());
    let client = Stream::connect_from(builder.bind(link).unwrap(), listener.uri()).await;
    (client.unwrap(), listener.accept().await.unwrap())
}

async fn rest_of(stream: &mut (impl AsyncReadExt + Unpin)) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).await.unwrap();
    bytes
}

fn more_than_is_buffered() -> Vec<u8> {
    pattern(2, MIB + 1).repeat(16)
}

/// Writes from `data` until the stream has been full for a while. Returns how much it took.
async fn write_until_full(stream: &mut Stream, data: &[u8]) -> usize {
    let mut written = 0;
    while let Ok(len) = timeout(QUIET, stream.write(&data[written..])).await {
        written += len.unwrap();
        assert!(written < data.len(), "nothing held the writer back");
    }
    written
}

#[test]
fn bytes_come_back_whole_whatever_the_writes_the_reads_and_the_settings() {
    each_link(|link| {
        let small = Endpoint::builder().max_send_size(7);
        let manual = Endpoint::builder().progress(Progress::Manual).max_operations(4);
        let large = Endpoint::builder().max_send_size(8 * MIB);
        on_each_runtime(async || {
            for (builder, len) in [(&small, 20 * KIB), (&manual, 2 * MIB), (&large, 6 * MIB)] {
                let ((client, server), data) = (pair_with(builder.clone(), link).await, pattern(1, len));
                let echo = tokio::spawn(async move {
                    let (mut reader, mut writer) = tokio::io::split(server);
                    tokio::io::copy(&mut reader, &mut writer).await.unwrap()
                });
                let (mut reader, mut writer) = tokio::io::split(client);
                let write = async {
                    let mut rest = &data[..];
                    for size in [0, 1, 100, 70_000, 5, 3000].into_iter().cycle() {
                        let slices: Vec<_> = rest
                            .chunks(size.max(1))
                            .take(size % 97)
                            .flat_map(|it| [it, &[]])
                            .map(IoSlice::new)
                            .collect();
                        rest = &rest[writer.write_vectored(&slices).await.unwrap()..];
                        rest = &rest[writer.write(&rest[..size.min(rest.len())]).await.unwrap()..];
                        if rest.is_empty() {
                            return writer.shutdown().await.unwrap();
                        }
                    }
                };
                assert!(tokio::join!(write, rest_of(&mut reader)).1 == data);
                assert_eq!(echo.await.unwrap(), len as u64);
            }
        });
    });
}

#[test]
fn shutting_down_ends_one_direction() {
    each_link(|link| {
        on_each_runtime(async || {
            let (mut client, mut server) = pair(link).await;
            client.write_all(b"request").await.unwrap();
            client.shutdown().await.unwrap();
            client.shutdown().await.unwrap();
            assert_eq!(client.write(b"more").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
            assert_eq!(rest_of(&mut server).await, b"request");
            assert_eq!(rest_of(&mut server).await, b"");
            server.write_all(b"reply").await.unwrap();
            drop(server);
            assert_eq!(rest_of(&mut client).await, b"reply");
        });
    });
}

#[test]
fn a_reader_holds_its_writer_back_and_gets_all_that_was_written_before_a_drop() {
    each_link(|link| {
        on_each_runtime(async || {
            for shuts_down in [false, true] {
                let ((mut client, mut server), data) = (pair(link).await, more_than_is_buffered());
                let written = write_until_full(&mut client, &data).await;
                if shuts_down {
                    assert!(tokio::join!(client.shutdown(), rest_of(&mut server)).1 == data[..written]);
                } else {
                    // The drop must not wait for this thread to read.
                    drop(client);
                    assert!(rest_of(&mut server).await == data[..written]);
                }
            }
        });
    });
}

#[test]
fn a_writer_that_waits_for_room_hears_that_the_reader_has_gone() {
    each_link(|link| {
        on_each_runtime(async || {
            let ((mut client, server), data) = (pair(link).await, more_than_is_buffered());
            write_until_full(&mut client, &data).await;
            let (written, ()) = tokio::join!(client.write_all(&data), async { drop(server) });
            assert_eq!(written.unwrap_err().kind(), ErrorKind::ConnectionReset);
        });
    });
}

/// Checks that reads give `arrived` and then a reset, and that nothing else succeeds.
async fn assert_reset(stream: &mut Stream, arrived: &[u8]) {
    let mut bytes = Vec::new();
    let outcomes = [
        stream.read_to_end(&mut bytes).await.map(drop),
        stream.flush().await,
        stream.shutdown().await,
        stream.read(&mut [0]).await.map(drop),
    ];
    assert!(bytes == arrived);
    assert_eq!(outcomes.map(|it| it.map_err(|error| error.kind())), [Err(ErrorKind::ConnectionReset); 4]);
    stream.write(b"more").await.unwrap_err();
}

#[test]
fn a_peer_that_closes_with_bytes_unread_resets_the_stream() {
    each_link(|link| {
        run(runtime::Builder::new_current_thread(), async {
            for (read, shuts_down) in [(0, false), (2, false), (0, true), (2, true)] {
                let (mut client, mut server) = pair(link).await;
                client.write_all(b"put").await.unwrap();
                if shuts_down {
                    client.shutdown().await.unwrap();
                }
                client.connection().flush().await.unwrap();
                server.read_exact(&mut vec![0; read]).await.unwrap();
                server.write_all(b"no").await.unwrap();
                drop(server);
                assert_reset(&mut client, b"no").await;
            }
        });
    });
}

/// Connects, reads one byte, and exits with its stream open.
fn hasty_client(uri: &str) {
    run(runtime::Builder::new_current_thread(), async {
        let mut stream = Stream::connect(uri).await.unwrap();
        stream.read_u8().await.unwrap();
        std::process::exit(0);
    });
}

#[test]
fn a_peer_that_exits_resets_the_stream_only_if_it_left_bytes_unread() {
    each_link(|link| {
        run(runtime::Builder::new_current_thread(), async {
            let listener = Listener::bind(link).unwrap();
            for (bytes, end) in [(&b"a"[..], Ok(0)), (b"ab", Err(ErrorKind::ConnectionReset))] {
                let _client = Process::spawn(listener.uri(), hasty_client);
                let mut stream = listener.accept().await.unwrap();
                stream.write_all(bytes).await.unwrap();
                assert_eq!(stream.read(&mut [0]).await.map_err(|error| error.kind()), end);
            }
        });
    });
}

#[test]
fn a_reset_shows_while_the_peer_still_has_bytes_to_send() {
    each_link(|link| {
        run(runtime::Builder::new_current_thread(), async {
            let ((mut client, mut server), data) = (pair(link).await, more_than_is_buffered());
            let written = write_until_full(&mut server, &data).await;
            write_until_full(&mut client, &data).await;
            drop(server);
            let outcomes = [client.write_all(&data).await, client.flush().await, client.shutdown().await];
            assert_eq!(outcomes.map(|it| it.unwrap_err().kind()), [ErrorKind::ConnectionReset; 3]);
            assert_reset(&mut client, &data[..written]).await;
        });
    });
}

#[test]
fn bytes_that_cross_the_peers_close_reset_the_stream_but_a_shutdown_does_not() {
    each_link(|link| {
        run(runtime::Builder::new_current_thread(), async {
            for bytes in [&b""[..], b"late"] {
                // The client makes no progress between its calls, so it has yet to hear of the close.
                let (mut client, server) = pair_with(Endpoint::builder().progress(Progress::Manual), link).await;
                drop(server);
                let written = client.write_all(bytes).await;
                let shut_down = client.shutdown().await;
                if bytes.is_empty() || written.is_err() {
                    shut_down.unwrap();
                    assert_eq!(rest_of(&mut client).await, b"");
                } else {
                    assert_reset(&mut client, b"").await;
                }
            }
        });
    });
}

#[test]
fn a_peer_that_has_read_every_byte_closes_cleanly() {
    each_link(|link| {
        run(runtime::Builder::new_current_thread(), async {
            let (mut client, mut server) = pair(link).await;
            client.write_all(b"put").await.unwrap();
            client.shutdown().await.unwrap();
            client.connection().flush().await.unwrap();
            assert_eq!((server.read_u8().await.unwrap(), server.read_u16().await.unwrap()), (0x70, 0x7574));
            drop(server);
            assert_eq!(rest_of(&mut client).await, b"");
            client.flush().await.unwrap();
            client.shutdown().await.unwrap();
        });
    });
}

/// Connects, writes a few bytes, and waits to be killed.
fn doomed_client(uri: &str) {
    run(runtime::Builder::new_current_thread(), async {
        let mut stream = Stream::connect(uri).await.unwrap();
        stream.write_all(b"last words").await.unwrap();
        stream.connection().flush().await.unwrap();
        Parent::tell("written");
        Parent::hear();
    });
}

#[test]
fn a_killed_peer_is_an_error_that_names_its_origin_and_never_an_end() {
    each_link(|link| {
        on_each_runtime(async || {
            let listener = Listener::bind(link).unwrap();
            let mut client = Process::spawn(listener.uri(), doomed_client);
            let (mut stream, mut bytes) = (listener.accept().await.unwrap(), Vec::new());
            client.hear();
            client.kill();
            let errors =
                [stream.read_to_end(&mut bytes).await, stream.read(&mut [0]).await, stream.write(b"anybody?").await];
            assert_eq!(bytes, b"last words");
            assert_eq!(stream.flush().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
            for error in errors.map(Result::unwrap_err) {
                assert_eq!(error.kind(), ErrorKind::ConnectionReset);
                assert!(error.to_string().contains(&stream.connection().origin().to_string()), "{error}");
            }
        });
    });
}

#[test]
fn a_silent_peer_times_out() {
    each_link(|link| {
        run(runtime::Builder::new_current_thread(), async {
            let listener = Listener::from(Endpoint::builder().keepalive(Some(3 * QUIET)).bind(link).unwrap());
            let mut client = Process::spawn(listener.uri(), doomed_client);
            let mut stream = listener.accept().await.unwrap();
            client.hear();
            client.freeze();
            assert_eq!(stream.read_to_end(&mut Vec::new()).await.unwrap_err().kind(), ErrorKind::TimedOut);
        });
    });
}

#[test]
fn streams_wait_to_be_accepted_and_outlive_their_listener() {
    each_link_alone(|link| {
        on_each_runtime(async || {
            let (listener, endpoint) = (Listener::bind(link).unwrap(), Arc::new(Endpoint::bind(link).unwrap()));
            let uri = listener.uri().to_owned();
            let connect = || Stream::connect_from(Arc::clone(&endpoint), &uri);
            connect().await.unwrap().write_all(b"and gone").await.unwrap();
            let [mut kept, mut unaccepted] = [connect().await.unwrap(), connect().await.unwrap()];
            assert_eq!(rest_of(&mut listener.accept().await.unwrap()).await, b"and gone");
            let mut accepted = listener.accept().await.unwrap();
            drop(listener);
            assert_reset(&mut unaccepted, b"").await;
            assert_is!(connect().await, Err(Error::Unreachable { .. }));
            kept.write_u8(7).await.unwrap();
            assert_eq!(accepted.read_u8().await.unwrap(), 7);
        });
    });
}

#[test]
fn a_listener_rejects_a_connection_that_is_no_stream() {
    run(runtime::Builder::new_current_thread(), async {
        let (listener, client) = (Listener::bind("sm://").unwrap(), Endpoint::bind("sm://").unwrap());
        tokio::select! {
            accepted = listener.accept() => panic!("{accepted:?}"),
            dialled = client.dial(listener.uri()) => assert_names(&dialled.unwrap_err(), "Stream::connect"),
        }
    });
}

#[test]
fn closing_the_endpoint_of_a_dropped_stream_reports_no_loss() {
    each_link(|link| {
        run(runtime::Builder::new_current_thread(), async {
            let ((mut client, server), data) = (pair(link).await, more_than_is_buffered());
            let endpoint = Arc::clone(client.endpoint());
            write_until_full(&mut client, &data).await;
            drop((client, server));
            assert_eq!(Arc::into_inner(endpoint).unwrap().close_async().await, Ok(()));
        });
    });
}

#[test]
fn a_cancelled_write_holds_nothing_else_up() {
    each_link(|link| {
        run(runtime::Builder::new_current_thread(), async {
            let ((mut client, mut server), data) = (pair(link).await, more_than_is_buffered());
            let mut received = vec![0; write_until_full(&mut client, &data).await + 1];
            let feed_and_flush = async {
                client.connection().feed(b"x").await.unwrap();
                client.connection().flush().await.unwrap();
            };
            tokio::join!(feed_and_flush, server.read_exact(&mut received)).1.unwrap();
            assert_eq!(received.pop(), Some(b'x'));
            assert!(data.starts_with(&received));
            client.write_all(b"the rest").await.unwrap();
            drop(client);
            assert_eq!(rest_of(&mut server).await, b"the rest");
        });
    });
}

#[test]
fn a_peer_that_shuts_down_and_closes_need_not_hear_our_goodbye() {
    each_link(|link| {
        run(runtime::Builder::new_current_thread(), async {
            let (mut client, mut server) = pair(link).await;
            client.write_all(b"unread").await.unwrap();
            server.shutdown().await.unwrap();
            drop(server);
            assert!(client.connection().end_readiness().wait(Some(PATIENCE)));
            client.write_all(b"goodbye").await.unwrap();
            client.flush().await.unwrap();
            assert_eq!(client.write(b"more").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
            client.shutdown().await.unwrap();
            assert_eq!(rest_of(&mut client).await, b"");
        });
    });
}

async fn inboxes(client: &Endpoint, server: &Endpoint) -> (Inbox, Inbox) {
    tokio::try_join!(client.dial(server.uri()), server.accept_async(0)).unwrap()
}

#[test]
fn a_sink_waits_for_room_and_closes_once_its_messages_have_arrived() {
    each_link(|link| {
        on_each_runtime(async || {
            let [client, server] = [(); 2].map(|()| {
                Endpoint::builder().max_send_size(MIB).max_operations(4).max_receive_bytes(2 * MIB).bind(link).unwrap()
            });
            let (ours, theirs) = inboxes(&client, &server).await;
            let messages: Vec<Bytes> =
                (0..60).map(|seed| pattern(seed, [0, 100, 60_000, MIB][seed as usize % 4]).into()).collect();
            let mut sink = ours.connection().sink();
            assert_is!(sink.send(vec![0; MIB + 1].into()).await, Err(Error::TooLarge { .. }));
            let mut sending = futures_util::stream::iter(messages.clone()).map(Ok).forward(&mut sink).fuse();
            timeout(QUIET, &mut sending).await.expect_err("nothing held the sink back");
            let receiving = theirs.map_ok(fabricci::Message::into_bytes).try_collect::<Vec<_>>();
            assert!(tokio::try_join!(sending, receiving).unwrap().1 == messages);
            assert_eq!(sink.send(Bytes::new()).await, Err(Error::Disconnected));
        });
    });
}

#[test]
fn a_sinks_cancelled_send_holds_nothing_else_up() {
    each_link(|link| {
        run(runtime::Builder::new_current_thread(), async {
            let [client, server] = [(); 2].map(|()| Endpoint::builder().max_operations(4).bind(link).unwrap());
            let (ours, mut theirs) = inboxes(&client, &server).await;
            let (mut sink, mut sent) = (ours.connection().sink(), 0);
            while timeout(QUIET, sink.send(vec![1; 1000].into())).await.is_ok() {
                sent += 1;
            }
            assert_is!(ours.connection().send(b"other", 0), Err(Error::Full));
            assert_eq!((&mut theirs).take(sent).count().await, sent);
            assert_is!(client.next_event().await, fabricci::OwnedEvent::Writable { .. });
            ours.connection().send_async(b"other").await.unwrap();
            sink.close().await.unwrap();
            let lengths: Vec<_> = theirs.map_ok(|message| message.len()).try_collect().await.unwrap();
            assert_eq!(lengths, [5, 1000]);
        });
    });
}

#[test]
fn a_sink_that_is_slow_to_take_its_turn_is_not_starved() {
    each_link(|link| {
        run(runtime::Builder::new_current_thread(), async {
            let [client, server] = [(); 2].map(|()| Endpoint::builder().max_operations(4).bind(link).unwrap());
            let (ours, mut theirs) = inboxes(&client, &server).await;
            let fill = async || {
                let mut fed = 0;
                while timeout(QUIET, ours.connection().feed(&[1; 1000])).await.is_ok() {
                    fed += 1;
                }
                fed
            };
            let (mut sink, fed) = (ours.connection().sink(), fill().await);
            timeout(QUIET, sink.send(vec![2; 1000].into())).await.expect_err("the connection is full");
            assert_eq!((&mut theirs).take(fed).count().await, fed);
            let fed = fill().await;
            sink.flush().await.unwrap();
            assert_eq!(theirs.skip(fed).next().await.unwrap().unwrap()[0], 2);
        });
    });
}
