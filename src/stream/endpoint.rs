//! The endpoint that a listener and its streams keep alive.

use std::ops::Deref;
use std::sync::Arc;

use crate::api::{Builder, Endpoint};
use crate::protocol::MAX_MESSAGE;

/// The settings of an endpoint that is opened for streams alone.
pub(super) fn builder() -> Builder {
    Endpoint::builder().max_send_size(MAX_MESSAGE)
}

/// A reference to an endpoint. If it is the last, its drop closes the endpoint without blocking the runtime.
#[derive(Clone, Debug)]
pub(super) struct SharedEndpoint(Option<Arc<Endpoint>>);

impl From<Arc<Endpoint>> for SharedEndpoint {
    fn from(endpoint: Arc<Endpoint>) -> Self {
        Self(Some(endpoint))
    }
}

impl Deref for SharedEndpoint {
    type Target = Arc<Endpoint>;

    fn deref(&self) -> &Arc<Endpoint> {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl Drop for SharedEndpoint {
    fn drop(&mut self) {
        // Closing waits for the peers to read, and one of them may be a task of this thread.
        if let Some(endpoint) = self.0.take().and_then(Arc::into_inner)
            && endpoint.shared().check_process().is_ok()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn_blocking(|| drop(endpoint));
        }
    }
}
