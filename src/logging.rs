//! The log that `CCI_DEBUG` turns on.
//!
//! The usual subscribers format in a thread-local buffer, and panic once a thread or the process has begun to end. That is
//! when endpoints are closed, so this one keeps no state.

use std::fmt::{self, Write};
use std::os::fd::AsFd;
use std::time::SystemTime;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Event, Level, Metadata, Subscriber, dispatcher};

struct StandardError;

/// Does nothing if the program has a subscriber.
pub(crate) fn log_to_standard_error() {
    let _ = tracing::subscriber::set_global_default(StandardError);
}

/// Runs `work` during the exit of the process, out of sight of any subscriber but ours.
pub(crate) fn at_exit(work: impl FnOnce()) {
    match dispatcher::get_default(Dispatch::is::<StandardError>) {
        true => work(),
        false => dispatcher::with_default(&Dispatch::none(), work),
    }
}

impl Subscriber for StandardError {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::DEBUG
    }

    fn event(&self, event: &Event<'_>) {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let mut line = format!("{time:.6} {:5} {}:", event.metadata().level(), event.metadata().target());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        let line = line.replace(char::is_control, " ") + "\n";
        let _ = rustix::io::write(std::io::stderr().as_fd(), line.as_bytes());
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
