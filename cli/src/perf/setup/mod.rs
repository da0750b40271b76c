//! What comes before a run: the server's process, the control connection, and the endpoints.

pub mod control;
pub mod endpoints;
pub mod local_server;
pub mod transport;
