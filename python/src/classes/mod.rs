//! The classes that mirror the library's API: the endpoint, and the objects that come from it.

pub mod connection;
mod connection_methods;
pub mod endpoint;
mod events;
pub mod exporter;
pub mod region;
pub mod request;
pub mod rma;
pub mod settings;
pub mod transfer;
