//! Tasks that wait on an endpoint, beside others that have work of their own.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::thread;

use tokio::time::sleep;

use crate::assert_is;
use crate::runtimes::{begin, each_progress, in_time, multi, single};
use crate::support::*;

/// Ends only if the runtime runs its other tasks, its timers and its I/O.
async fn other_work() {
    let (reader, mut writer) = std::os::unix::net::UnixStream::pair().unwrap();
    reader.set_nonblocking(true).unwrap();
    let reader = tokio::net::UnixStream::from_std(reader).unwrap();
    tokio::spawn(async move {
        sleep(ms(20)).await;
        std::io::Write::write_all(&mut writer, b"x").unwrap();
    });
    reader.readable().await.unwrap();
}

#[test]
fn a_task_that_spins_or_never_has_to_wait_starves_no_other_task_and_no_timer() {
    each_link(|link| {
        let endless = || Endpoint::builder().spin(Duration::MAX).linger(Duration::ZERO);
        let Pair { client, server, to_server, .. } = Pair::with(link, endless(), endless(), Attribute::Unreliable);
        single().block_on(async {
            let spinner = tokio::spawn(async move { client.next_event().await });
            other_work().await;
            let feeder = tokio::spawn(async move { while to_server.feed(b"more").await.is_ok() {} });
            let taker = tokio::spawn(async move {
                while server.wake(0).is_ok() {
                    server.next_event().await;
                }
            });
            other_work().await;
            assert!(!spinner.is_finished() && !feeder.is_finished() && !taker.is_finished());
        });
    });
}

#[test]
fn an_endpoint_whose_tasks_all_sleep_uses_no_processor() {
    each_link_alone(|link| {
        let (echo, runtimes) = (Echo::start(link), [single(), multi()]);
        for (runtime, progress) in runtimes.iter().flat_map(|on| [(on, Progress::default()), (on, Progress::Manual)]) {
            let endpoint = Arc::new(Endpoint::builder().progress(progress).bind(link).unwrap());
            for connection in [(); 8].map(|()| endpoint.reach(&echo.uri)) {
                runtime.spawn(async move {
                    let mut inbox = connection.inbox().unwrap();
                    for _ in 0..200 {
                        connection.feed(b"busy at first").await.unwrap();
                    }
                    while let Ok(Some(_)) = inbox.recv_async().await {}
                });
            }
            runtime.spawn(async move { endpoint.accept_async(0).await });
        }
        runtimes[0].block_on(async {
            let (used, start) = (|| system::cpu_time(std::process::id()), Instant::now());
            loop {
                let before = used();
                sleep(ms(250)).await;
                if used() - before < Duration::from_micros(500) {
                    break;
                }
                assert!(start.elapsed() < PATIENCE, "it still uses {:?} in 250 ms", used() - before);
            }
        });
    });
}

#[test]
fn a_sleeping_task_hears_its_news_after_the_spinner_is_dropped_or_forgotten() {
    each_link(|link| {
        let echo = Echo::start(link);
        let endpoint = Endpoint::builder().progress(Progress::Manual).spin(ms(1)).bind(link).unwrap();
        let connection = endpoint.reach(&echo.uri);
        for forget in [false, true] {
            single().block_on(async {
                let mut inbox = connection.inbox().unwrap();
                let sleeper = tokio::spawn(async move { inbox.recv_async().await });
                sleep(ms(10)).await;
                let mut spinner = Box::pin(endpoint.next_event());
                begin(spinner.as_mut()).await;
                connection.send_silent(b"news", 0).unwrap();
                if forget {
                    std::mem::forget(spinner)
                } else {
                    drop(spinner)
                }
                assert_eq!(*in_time(sleeper).await.unwrap().unwrap().unwrap(), *b"news");
            });
        }
    });
}

#[test]
fn futures_that_are_never_polled_again_keep_no_event_from_one_that_is() {
    each_link(|link| {
        each_progress(link, |endpoint| {
            single().block_on(async {
                let mut neglected = [(); 10].map(|()| Box::pin(endpoint.next_event()));
                for future in &mut neglected {
                    assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
                }
                let mut awaited = pin!(endpoint.next_event());
                begin(awaited.as_mut()).await;
                thread::scope(|scope| _ = scope.spawn(|| (thread::sleep(ms(20)), endpoint.wake(7).unwrap())));
                let mut polls = 0;
                let counted = std::future::poll_fn(|cx| {
                    polls += 1;
                    // The first poll is not the work of a waker.
                    if polls == 1 { std::task::Poll::Pending } else { awaited.as_mut().poll(cx) }
                });
                assert_is!(in_time(counted).await, OwnedEvent::Wake { context: 7, .. });
            });
        });
    });
}

#[test]
fn sleeping_tasks_hear_their_news_during_a_stream_of_sends_and_after_it() {
    each_link(|link| {
        let echo = Echo::start(link);
        for runtime in [single(), multi()] {
            each_progress(link, |endpoint| {
                let (stream, other) = (endpoint.reach(&echo.uri), endpoint.reach(&echo.uri));
                let mut inboxes = [&stream, &other].map(|connection| connection.inbox().unwrap()).into_iter();
                let mut read = |count| {
                    let mut inbox = inboxes.next().unwrap();
                    runtime.spawn(async move {
                        for _ in 0..count {
                            inbox.recv_async().await.unwrap().unwrap();
                        }
                    })
                };
                let (after, during) = (read(3000), read(1));
                runtime.block_on(in_time(async {
                    for number in 0..3000 {
                        stream.feed(b"stream").await.unwrap();
                        if number == 1000 {
                            other.send_silent(b"other", 0).unwrap();
                        }
                    }
                    (during.await.unwrap(), after.await.unwrap())
                }));
            });
        }
    });
}

#[test]
fn a_thread_that_polls_wakes_the_tasks_whose_news_it_finds() {
    each_link(|link| {
        let echo = Echo::start(link);
        each_progress(link, |endpoint| {
            let (busy, other, runtime) = (endpoint.reach(&echo.uri), endpoint.reach(&echo.uri), multi());
            let mut inbox = other.inbox().unwrap();
            let (heard, hear) = std::sync::mpsc::channel();
            runtime.spawn(async move {
                while let Ok(Some(_)) = inbox.recv_async().await {
                    heard.send(()).unwrap();
                }
            });
            let round_trip = || {
                busy.send_silent(b"busy", 0).unwrap();
                endpoint.poll(|event| assert_is!(event, Event::Recv { data: b"busy", .. }));
            };
            for _ in 0..3 {
                (0..300).for_each(|_| round_trip());
                other.send_silent(b"news", 0).unwrap();
                round_trip();
                hear.recv_timeout(PATIENCE).unwrap();
            }
        });
    });
}

#[test]
fn a_task_that_waits_for_a_request_does_not_spin() {
    each_link(|link| {
        let endpoint = Endpoint::builder().spin(Duration::MAX).bind(link).unwrap();
        single().block_on(async {
            let (mut request, mut polls) = (pin!(endpoint.next_request()), 0);
            let counted = std::future::poll_fn(|cx| {
                polls += 1;
                request.as_mut().poll(cx)
            });
            assert!(tokio::time::timeout(ms(50), counted).await.is_err());
            assert!(polls < 10, "it was polled {polls} times");
        });
    });
}
