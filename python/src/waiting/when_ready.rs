//! Runs a callback when an operation or a connection ends, to clean up after an object that the program has dropped.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use fabricci::Readiness;

use crate::threads::lock;

/// Calls `callback` once the wait is over, on whichever thread makes the progress and so perhaps without the GIL.
pub fn when_ready(readiness: Readiness, callback: impl FnOnce() + Send + 'static) {
    Arc::new(ReadyCallback(Mutex::new(CallbackState { wait: Some((readiness, Box::new(callback))), is_woken: false })))
        .wake();
}

/// A waker that polls its own `Readiness`. The library owns it until the wait ends.
/// Closing the endpoint ends every wait.
struct ReadyCallback(Mutex<CallbackState>);

struct CallbackState {
    /// It is taken out while it is polled, since polling may call the waker.
    wait: Option<(Readiness, Box<dyn FnOnce() + Send>)>,
    is_woken: bool,
}

impl Wake for ReadyCallback {
    fn wake(self: Arc<Self>) {
        let waker = Waker::from(Arc::clone(&self));
        let mut state = lock(&self.0);
        state.is_woken = true;
        while state.is_woken
            && let Some((mut readiness, callback)) = state.wait.take()
        {
            state.is_woken = false;
            drop(state);
            if Pin::new(&mut readiness).poll(&mut Context::from_waker(&waker)).is_ready() {
                return callback();
            }
            state = lock(&self.0);
            state.wait = Some((readiness, callback));
        }
    }
}
