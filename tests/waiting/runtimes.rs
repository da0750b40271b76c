//! An endpoint belongs to no runtime.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::mpsc;
use std::task::Poll;
use std::thread;

use tokio::runtime::{self, Runtime};

use crate::support::*;

pub fn single() -> Runtime {
    runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

pub fn multi() -> Runtime {
    runtime::Builder::new_multi_thread().worker_threads(3).enable_all().build().unwrap()
}

/// Fails at the deadline with no last poll, which would hide a lost wake-up.
pub async fn in_time<T>(future: impl Future<Output = T>) -> T {
    tokio::select! {
        biased;
        () = tokio::time::sleep(PATIENCE) => panic!("a wait did not end in time"),
        output = future => output,
    }
}

/// Polls a future once, with the waker of the current task.
pub async fn begin(mut future: Pin<&mut impl Future>) {
    assert!(poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx).is_pending())).await);
}

/// Calls `test` with an endpoint of each kind of progress. No timer or spin makes up for a wake-up that it loses.
pub fn each_progress(link: &str, test: impl Fn(Endpoint)) {
    for progress in [Progress::default(), Progress::Manual] {
        test(Endpoint::builder().progress(progress).spin(Duration::ZERO).send_timeout(None).bind(link).unwrap());
    }
}

async fn round_trips(connection: &Connection) {
    let mut inbox = connection.inbox().unwrap();
    for number in 0..50 {
        connection.feed(&message(number, 100)).await.unwrap();
        assert_eq!(number_of(&in_time(inbox.recv_async()).await.unwrap().unwrap()), number);
    }
}

#[test]
fn an_endpoint_works_on_a_second_runtime_while_the_first_stands_still_and_after_it_is_dropped() {
    each_link(|link| {
        let echo = Echo::start(link);
        each_progress(link, |endpoint| {
            let (connection, first) = (endpoint.reach(&echo.uri), single());
            first.block_on(round_trips(&connection));
            let second = multi();
            second.block_on(round_trips(&connection));
            drop((first, second));
            single().block_on(round_trips(&connection));
        });
    });
}

#[test]
fn an_endpoint_works_on_several_runtimes_at_once_as_they_come_and_go() {
    each_link(|link| {
        let echo = Echo::start(link);
        each_progress(link, |endpoint| {
            thread::scope(|scope| {
                for (start, connection) in [single, multi, single].map(|start| (start, endpoint.reach(&echo.uri))) {
                    scope.spawn(move || (0..5).for_each(|_| start().block_on(round_trips(&connection))));
                }
            });
        });
    });
}

#[test]
fn a_wait_that_began_on_a_runtime_that_is_gone_ends_on_another() {
    each_link(|link| {
        let peer = Endpoint::bind(link).unwrap();
        each_progress(link, |endpoint| {
            let mut request = pin!(endpoint.next_request());
            single().block_on(begin(request.as_mut()));
            single().block_on(async {
                begin(request.as_mut()).await;
                peer.ask(endpoint.uri());
                assert_eq!(in_time(request).await.unwrap().peer_uri(), peer.uri());
            });
        });
    });
}

#[test]
fn a_runtime_that_is_blocked_with_its_task_spinning_holds_up_no_other() {
    each_link(|link| {
        let echo = Echo::start(link);
        let endpoint = Endpoint::builder().progress(Progress::Manual).spin(ms(1)).bind(link).unwrap();
        let (connection, other) = (endpoint.reach(&echo.uri), multi());
        let (mut inbox, (done, outcome)) = (connection.inbox().unwrap(), mpsc::channel());
        other.spawn(async move { done.send(inbox.recv_async().await).unwrap() });
        thread::sleep(ms(20));
        single().block_on(async {
            let mut spinner = pin!(endpoint.next_event());
            begin(spinner.as_mut()).await;
            connection.send_silent(b"for the other", 0).unwrap();
            assert_eq!(*outcome.recv_timeout(PATIENCE).unwrap().unwrap().unwrap(), *b"for the other");
        });
    });
}
