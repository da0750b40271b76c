//! Clearing up after an object that the program has dropped, once its operation or its connection has ended.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use fabricci::Readiness;

use crate::threads::lock;

/// Calls `then` once the wait is over, on whichever thread makes the progress and so perhaps without the GIL.
pub fn when_ready(readiness: Readiness, then: impl FnOnce() + Send + 'static) {
    Arc::new(Watcher(Mutex::new(State { wait: Some((readiness, Box::new(then))), is_woken: false }))).wake();
}

/// The library owns it, as the waker of its own wait. Closing the endpoint ends every wait.
struct Watcher(Mutex<State>);

struct State {
    /// It is taken out while it is polled, since that may call the waker.
    wait: Option<(Readiness, Box<dyn FnOnce() + Send>)>,
    is_woken: bool,
}

impl Wake for Watcher {
    fn wake(self: Arc<Self>) {
        let waker = Waker::from(Arc::clone(&self));
        let mut state = lock(&self.0);
        state.is_woken = true;
        while state.is_woken
            && let Some((mut readiness, then)) = state.wait.take()
        {
            state.is_woken = false;
            drop(state);
            if Pin::new(&mut readiness).poll(&mut Context::from_waker(&waker)).is_ready() {
                return then();
            }
            state = lock(&self.0);
            state.wait = Some((readiness, then));
        }
    }
}
