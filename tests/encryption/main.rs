//! `tcp` with a key or certificates: what a relay on the path can see and do, and what each mistake is called.

#[path = "../support/mod.rs"]
mod support;

mod certificates;
mod common;
mod impostor;
mod relay;
mod settings;
mod strangers;
mod wire;
