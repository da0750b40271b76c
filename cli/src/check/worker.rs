//! A worker process: it takes its job, opens its endpoint, plays its role, and says how that went.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fabricci::Endpoint;
use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use serde::de::DeserializeOwned;

use super::job::{self, Job, Note, Role};
use super::place::Place;
use super::{driver, opener, orders, responder};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

pub fn run(parent: Option<i32>) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(getppid().map(|pid| pid.as_raw_nonzero().get()) == parent, "the supervisor has already ended");
    let job: Job = hear()?;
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
            say(&Note::Finished(seen));
        }
        Err(error) => say(&Note::Failed(format!("{error:#}"))),
    }
    Ok(())
}

fn play(endpoint: &Endpoint, job: &Job) -> Result<String> {
    say(&Note::Listening(endpoint.uri().into()));
    match &job.role {
        Role::LocalOpener => {}
        Role::ServerOpener => opener::give_roster(endpoint)?,
        Role::ClientOpener(server) => opener::get_roster(endpoint, server)?,
        Role::Responder => return responder::run(endpoint),
        Role::Driver(check, uris) => return driver::run(endpoint, *check, uris),
    }
    opener::describe(endpoint, &job.place)?;
    Ok(match &job.role {
        Role::LocalOpener => format!("opened {}; the peers are on this host", endpoint.uri()),
        Role::ClientOpener(server) => format!("opened {}, and reached {server}", endpoint.uri()),
        _ => format!("opened {}, and a client came", endpoint.uri()),
    })
}

pub fn hear<T: DeserializeOwned>() -> Result<T> {
    Ok(serde_json::from_str(&io::stdin().lines().next().context("the supervisor has ended")??)?)
}

pub fn say(note: &Note) {
    // This fails only if the supervisor has ended, and then so do we.
    let _ = io::stdin().as_fd().try_clone_to_owned().and_then(|socket| job::write_line(File::from(socket), note));
}

pub fn step(what: impl Into<String>) {
    say(&Note::Step(what.into()));
}
