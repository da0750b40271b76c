//! A worker process: it takes its job, opens its endpoint, plays its role, and says how that went.

use std::time::Duration;

use anyhow::Result;
use fabricci::Endpoint;

use super::job::{Job, Update, WorkerRole, read_from_supervisor, step, tell_supervisor};
use super::{driver, opener, orders, responder};
use crate::common::child::die_with_parent;

/// Shorter fails slow fabrics. Longer lets the default `--timeout` end the check first, with no cause given.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

pub fn run(parent: i32) -> Result<()> {
    die_with_parent(parent, "supervisor")?;
    let job: Job = read_from_supervisor()?;
    step("opening an endpoint");
    let builder = Endpoint::builder().max_send_size(orders::REGION_LEN).connect_timeout(CONNECT_TIMEOUT);
    let opened = job.place.open(job.security.apply(builder));
    // The endpoint is closed only after the verdict has gone, since closing may hang or crash too.
    let verdict = match &opened {
        Ok(endpoint) => play_role(endpoint, &job).map_err(|error| format!("{error:#}")),
        Err(error) => Err(format!("{error:#}")),
    };
    tell_supervisor(&Update::Verdict(verdict.inspect(|_| step("closing the endpoint"))));
    Ok(())
}

fn play_role(endpoint: &Endpoint, job: &Job) -> Result<String> {
    tell_supervisor(&Update::Listening(endpoint.uri().into()));
    let ending = match &job.role {
        WorkerRole::Responder => return responder::run(endpoint),
        WorkerRole::Driver(check, uris) => return driver::run(endpoint, *check, uris),
        WorkerRole::LocalOpener => "; the peers are on this host".into(),
        WorkerRole::ServerOpener => opener::send_uris(endpoint).map(|()| ", and a client came".into())?,
        WorkerRole::ClientOpener(uri) => {
            opener::receive_uris(endpoint, uri).map(|()| format!(", and reached {uri}"))?
        }
    };
    opener::describe_device(endpoint, &job.place)?;
    Ok(format!("opened {}{ending}", endpoint.uri()))
}
