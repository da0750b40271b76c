//! The library's log records, written to a pipe that a Python thread reads.
//!
//! Records are made under an endpoint's lock, for which a thread with the GIL may be waiting. So nothing here may
//! take the GIL, or wait for anything.
#![allow(unsafe_code)]

use std::fmt::{self, Write};
use std::sync::atomic::{AtomicI32, Ordering};

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

static PIPE: AtomicI32 = AtomicI32::new(-1);

/// Sends the records to a non-blocking pipe, which must stay open, or nowhere for -1. Each is a line: its level as
/// `logging` numbers them, a space and its text.
#[pyfunction]
pub fn log_to(pipe: i32) {
    PIPE.store(pipe, Ordering::Relaxed);
    // Only the first call installs it.
    let _ = tracing::subscriber::set_global_default(ToPipe);
}

struct ToPipe;

impl Subscriber for ToPipe {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::DEBUG
    }

    fn event(&self, event: &Event<'_>) {
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            Level::INFO => 20,
            _ => 10,
        };
        let mut text = level.to_string();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(text, " {value:?}"),
                name => write!(text, " {name}={value:?}"),
            };
        });
        // A pipe takes a line of this length whole or not at all.
        let mut line = text.replace('\n', " ").into_bytes();
        line.truncate(libc::PIPE_BUF - 1);
        line.push(b'\n');
        // SAFETY: the call only reads the line. If the pipe is full or there is none, it fails and the record is lost.
        unsafe { libc::write(PIPE.load(Ordering::Relaxed), line.as_ptr().cast(), line.len()) };
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
