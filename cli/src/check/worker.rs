//! A worker process: it takes its job, opens its endpoint, plays its role, and says how that went.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fabricci::Endpoint;
use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use serde::de::DeserializeOwned;

use super::job::{self, Job, Update, WorkerRole};
use super::place::Place;
use super::{driver, opener, orders, responder};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

pub fn run(parent: Option<i32>) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(getppid().map(|pid| pid.as_raw_nonzero().get()) == parent, "the supervisor has already ended");
    let job: Job = read_from_supervisor()?;
    step("opening an endpoint");
    let builder = Endpoint::builder().max_send_size(orders::REGION_LEN).connect_timeout(CONNECT_TIMEOUT);
    let builder = job.key_file.iter().fold(builder, |builder, path| builder.key_file(path));
    let opened = match &job.place {
        Place::At(uri) => builder.bind(uri),
        Place::Facing(peer) => builder.facing(peer),
    };
    // The endpoint is closed only after the verdict has gone, since closing may hang or crash too.
    match opened.as_ref().map_err(|error| error.clone().into()).and_then(|endpoint| play(endpoint, &job)) {
        Ok(seen) => {
            step("closing the endpoint");
            tell_supervisor(&Update::Finished(seen));
        }
        Err(error) => tell_supervisor(&Update::Failed(format!("{error:#}"))),
    }
    Ok(())
}

fn play(endpoint: &Endpoint, job: &Job) -> Result<String> {
    tell_supervisor(&Update::Listening(endpoint.uri().into()));
    match &job.role {
        WorkerRole::LocalOpener => {}
        WorkerRole::ServerOpener => opener::send_responder_uris(endpoint)?,
        WorkerRole::ClientOpener(server) => opener::receive_responder_uris(endpoint, server)?,
        WorkerRole::Responder => return responder::run(endpoint),
        WorkerRole::Driver(check, uris) => return driver::run(endpoint, *check, uris),
    }
    opener::describe(endpoint, &job.place)?;
    Ok(match &job.role {
        WorkerRole::LocalOpener => format!("opened {}; the peers are on this host", endpoint.uri()),
        WorkerRole::ClientOpener(server) => format!("opened {}, and reached {server}", endpoint.uri()),
        _ => format!("opened {}, and a client came", endpoint.uri()),
    })
}

pub fn read_from_supervisor<T: DeserializeOwned>() -> Result<T> {
    Ok(serde_json::from_str(&io::stdin().lines().next().context("the supervisor has ended")??)?)
}

pub fn tell_supervisor(update: &Update) {
    // This fails only if the supervisor has ended, and then so do we.
    let _ = io::stdin().as_fd().try_clone_to_owned().and_then(|socket| job::write_line(File::from(socket), update));
}

pub fn step(what: impl Into<String>) {
    tell_supervisor(&Update::Step(what.into()));
}
