//! A waker is the program's code, and may do anything that the program may.

use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;

use fabricci::Inbox;

use crate::runtimes::single;
use crate::support::*;

type Action = Box<dyn FnOnce() + Send>;

/// Acts when it is woken, or else when it is dropped.
struct Acting(Mutex<Option<Action>>);

impl Wake for Acting {
    fn wake(self: Arc<Self>) {}
}

impl Drop for Acting {
    fn drop(&mut self) {
        self.0.get_mut().unwrap().take().unwrap()();
    }
}

/// Starts a wait whose waker does `action` and then reports.
fn wait_with(mut inbox: Inbox, action: impl FnOnce() + Send + 'static) -> (impl Sized, mpsc::Receiver<()>) {
    let (done, outcome) = mpsc::channel();
    let action: Action = Box::new(move || (action(), done.send(()).unwrap()).0);
    let waker = Waker::from(Arc::new(Acting(Mutex::new(Some(action)))));
    let mut wait = Box::pin(async move { inbox.recv_async().await });
    assert!(wait.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    (wait, outcome)
}

/// Uses an endpoint in many ways, drops its only region, and then drops it with a send unfinished.
fn use_and_drop(endpoint: Endpoint, connection: &Connection) -> impl FnOnce() + Send + use<> {
    let (region, connection) = (endpoint.allocate(KIB, Access::Read).unwrap(), connection.clone());
    move || {
        endpoint.wake(1).unwrap();
        assert!(matches!(endpoint.event(), OwnedEvent::Wake { context: 1, .. }));
        connection.send_blocking(b"from the waker").unwrap();
        connection.send_silent(b"last", 0).unwrap();
        drop((region, endpoint));
    }
}

fn pair(link: &str, progress: Progress) -> Pair {
    let client = Endpoint::builder().progress(progress).spin(Duration::ZERO).send_timeout(None).linger(2 * PATIENCE);
    Pair::with(link, client, Endpoint::builder(), Attribute::ReliableOrdered)
}

fn assert_heard_the_waker(server: &Endpoint) {
    assert_eq!([server.received(), server.received()], [&b"from the waker"[..], b"last"]);
    assert_eq!(server.disconnected(), DisconnectReason::Closed);
}

#[test]
fn a_waker_on_the_background_thread_may_use_and_drop_the_endpoint() {
    each_link(|link| {
        let Pair { client, server, to_server, to_client } = pair(link, Progress::default());
        let (_wait, outcome) = wait_with(to_server.inbox().unwrap(), use_and_drop(client, &to_server));
        to_client.send_silent(b"wake up", 0).unwrap();
        outcome.recv_timeout(PATIENCE).unwrap();
        assert_heard_the_waker(&server);
    });
}

#[test]
fn a_waker_in_the_driver_of_a_runtime_may_use_and_drop_the_endpoint() {
    each_link(|link| {
        let Pair { client, server, to_server, to_client } = pair(link, Progress::Manual);
        single().block_on(async {
            let (_wait, outcome) = wait_with(to_server.inbox().unwrap(), use_and_drop(client, &to_server));
            to_client.send_silent(b"wake up", 0).unwrap();
            let start = Instant::now();
            while outcome.try_recv().is_err() {
                assert!(start.elapsed() < PATIENCE, "the waker was not called");
                tokio::time::sleep(ms(1)).await;
            }
        });
        assert_heard_the_waker(&server);
    });
}

#[test]
fn the_waker_of_a_cancelled_wait_may_use_and_drop_the_endpoint() {
    each_link(|link| {
        let Pair { client, server, to_server, .. } = pair(link, Progress::default());
        let (wait, outcome) = wait_with(to_server.inbox().unwrap(), use_and_drop(client, &to_server));
        drop(wait);
        outcome.try_recv().unwrap();
        assert_heard_the_waker(&server);
    });
}

#[test]
fn a_waker_may_block_on_the_endpoint_though_its_thread_was_about_to_sleep_on_it() {
    each_link(|link| {
        let Pair { client, server, to_server, to_client } = pair(link, Progress::Manual);
        let other = thread::scope(|scope| {
            scope.spawn(|| server.admit());
            client.reach(server.uri())
        });
        // The runtime stands still, so only the thread finds the message.
        let runtime = single();
        let _inside = runtime.enter();
        let inbox = to_server.inbox().unwrap();
        let (_wait, outcome) = wait_with(inbox, move || other.send_blocking(b"from the waker").unwrap());
        to_client.send_silent(b"wake up", 0).unwrap();
        thread::sleep(ms(20));
        let client = Arc::new(client);
        let sleeper = thread::spawn({
            let client = Arc::clone(&client);
            move || client.wait_event()
        });
        outcome.recv_timeout(PATIENCE).unwrap();
        assert_eq!(server.received(), b"from the waker");
        client.wake(0).unwrap();
        assert!(matches!(sleeper.join().unwrap(), OwnedEvent::Wake { .. }));
    });
}
