//! Where the peer of a request or a connection was observed to be.

use super::{ConnectRequest, Connection};
use crate::origin::Origin;

impl ConnectRequest {
    /// Where the request came from. Unlike [`peer_uri`](Self::peer_uri), the peer cannot choose it.
    pub fn origin(&self) -> Origin {
        self.request.origin
    }
}

impl Connection {
    /// Where the peer is: the address or process that connected, or that answered our connect.
    pub fn origin(&self) -> Origin {
        self.0.peer().origin
    }
}
