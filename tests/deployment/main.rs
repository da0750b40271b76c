//! Hosts with several addresses, containers, fixed ports and keys. Each test builds its own network of namespaces.

#[path = "../support/mod.rs"]
mod support;

mod addresses;
mod children;
mod containers;
mod forks;
mod hosts;
mod keys;
mod listeners;
mod names;
mod ports;
mod same_host;
mod wildcards;
