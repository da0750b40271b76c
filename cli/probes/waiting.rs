//! How waiting behaves on a shared core. `scripts/compare` starts these processes, and pins them.
//!
//! | Arguments | Prints |
//! |---|---|
//! | `echo WAIT URI` | the URI that it has bound; it then echoes until it is killed |
//! | `ping WAIT SERVER SECONDS` | the microseconds of a round trip |
//! | `work poll\|alone SERVER SECONDS` | the share of a core that a loop of 2 µs of work gets, with or without a `try_poll` |
//!
//! `WAIT` is `poll`, `try-poll` in a loop, `with-event`, or `no-spin` for `with_event` with `spin(0)`.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use clap::ValueEnum;
use fabricci::{Attribute, Builder, Connection, Endpoint, Event};
use rustix::time::{ClockId, clock_gettime};

const WORK: Duration = Duration::from_micros(2);

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let wait = |name| Wait::from_str(name, false).map_err(|error| anyhow!(error));
    let time = |seconds: &str| anyhow::Ok(Duration::try_from_secs_f64(seconds.parse()?)?);
    let figure = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["echo", how, uri] => return echo(wait(how)?, uri),
        ["ping", how, server, seconds] => ping(wait(how)?, server, time(seconds)?)?,
        ["work", how @ ("poll" | "alone"), server, seconds] => work(how == "poll", server, time(seconds)?)?,
        _ => bail!("usage: waiting echo WAIT URI | ping WAIT SERVER SECONDS | work poll|alone SERVER SECONDS"),
    };
    println!("{figure}");
    Ok(())
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Wait {
    Poll,
    TryPoll,
    WithEvent,
    NoSpin,
}

impl Wait {
    fn builder(self) -> Builder {
        if self == Self::NoSpin { Endpoint::builder().spin(Duration::ZERO) } else { Endpoint::builder() }
    }

    fn next<R>(self, endpoint: &Endpoint, f: impl Fn(Event<'_>) -> R) -> R {
        match self {
            Self::Poll => endpoint.poll(f),
            Self::WithEvent | Self::NoSpin => endpoint.with_event(f),
            Self::TryPoll => loop {
                if let Some(outcome) = endpoint.try_poll(&f) {
                    break outcome;
                }
            },
        }
    }
}

fn echo(wait: Wait, uri: &str) -> Result<()> {
    let endpoint = wait.builder().bind(uri)?;
    println!("{}", endpoint.uri());
    loop {
        wait.next(&endpoint, |event| match event {
            Event::ConnectRequest(request) => {
                request.accept(0);
                Ok(())
            }
            Event::Recv { connection, data, .. } => connection.send(data, 0),
            _ => Ok(()),
        })?;
    }
}

fn connect(wait: Wait, server: &str) -> Result<(Endpoint, Connection)> {
    let endpoint = wait.builder().facing(server)?;
    let connection = endpoint.connect_blocking(server, &[], Attribute::ReliableOrdered, 0, None)?;
    Ok((endpoint, connection))
}

fn round_trip(wait: Wait, endpoint: &Endpoint, connection: &Connection) -> Result<()> {
    connection.send(&[0; 8], 0)?;
    let is_echo = |event: Event<'_>| match event {
        Event::Recv { .. } => Ok(true),
        Event::Send { result: Ok(()), .. } => Ok(false),
        other => bail!("unexpected {other:?}"),
    };
    while !wait.next(endpoint, is_echo)? {}
    Ok(())
}

fn ping(wait: Wait, server: &str, time: Duration) -> Result<f64> {
    let (endpoint, connection) = connect(wait, server)?;
    let mean_over = |time| {
        let (start, mut count) = (Instant::now(), 0);
        while count == 0 || start.elapsed() < time {
            round_trip(wait, &endpoint, &connection)?;
            count += 1;
        }
        Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(count))
    };
    mean_over(time / 10)?;
    mean_over(time)
}

fn work(polls: bool, server: &str, time: Duration) -> Result<f64> {
    let (endpoint, connection) = connect(Wait::WithEvent, server)?;
    round_trip(Wait::WithEvent, &endpoint, &connection)?;
    let processor_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
    let (start, used_before) = (Instant::now(), processor_time()?);
    while start.elapsed() < time {
        let began = Instant::now();
        while began.elapsed() < WORK {}
        if polls && let Some(event) = endpoint.try_poll(|event| format!("{event:?}")) {
            bail!("unexpected {event}");
        }
    }
    Ok((processor_time()? - used_before).div_duration_f64(start.elapsed()))
}
