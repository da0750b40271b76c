//! `fabricci perf`: the client's and the server's course through a series of runs.
//!
//! The two agree on each run over a control connection. A run has endpoints of its own, so that the client's
//! settings hold on both sides, and the control endpoint sleeps while the run is measured.

mod control;
mod driver;
mod events;
mod flow;
mod local;
mod memory;
mod operations;
mod options;
mod pages;
mod payload;
mod place;
mod plan;
mod report;
mod responder;
mod role;
mod route;
mod site;
mod sorter;
mod team;

use std::io::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use control::{Control, Note};
use local::LocalServer;
pub use options::{EXAMPLES, Options};
use place::Place;
use plan::{Plan, Side};
use report::Printer;
use site::Site;
use team::Team;

/// Serves one client's runs.
pub fn serve(options: &Options) -> Result<()> {
    if let Some(parent) = options.parent {
        local::die_with(parent)?;
    }
    raise_descriptor_limit();
    let place = match (options.listen.as_ref().and_then(Option::as_deref), &options.transport) {
        (Some(uri), transport) => {
            place::check_agreement(uri, transport.as_ref())?;
            Place::At(uri.into())
        }
        (None, Some(transport)) => transport.place()?,
        (None, None) => Place::Default,
    };
    let site = Site { place, flags: options.deployment.clone() };
    let endpoint = site.open_control()?;
    writeln!(io::stdout(), "{}", endpoint.uri())?;
    let control = Control::accept(endpoint)?;
    control.reporting_failure(|| {
        loop {
            match control.receive()? {
                Note::Run(plan) => respond(&control, &site, &plan)?,
                Note::Goodbye => return Ok(()),
                other => bail!("the client sent {other:?} where a run was due"),
            }
        }
    })
}

fn respond(control: &Control, site: &Site, plan: &Plan) -> Result<()> {
    plan.check().context("the client's parameters are wrong")?;
    let team = Team::open(plan, Side::Server, |index, builder| site.open_for_run(control, index, builder))?;
    control.send(&match site::is_forwarded(control) {
        true => Note::Following,
        false => Note::Ready(team.endpoints().map(|endpoint| site::uri_for(control, endpoint)).collect()),
    })?;
    team.run(control, &responder::Responder, || {}).map(drop)
}

/// Makes the runs that the options ask for, and prints each.
pub fn measure(options: &Options) -> Result<()> {
    let plans = options.plans()?;
    raise_descriptor_limit();
    if let Some(uri) = &options.connect {
        place::check_agreement(uri, options.transport.as_ref())?;
        let place = match (&options.bind, &options.transport) {
            (Some(bind), _) => Place::At(bind.clone()),
            (None, Some(place::Choice::Default)) => Place::Default,
            (None, _) => Place::Facing(uri.clone()),
        };
        return drive(&Site { place, flags: options.deployment.clone() }, uri, &plans, options);
    }
    let place = options.transport.clone().unwrap_or_default().local_place()?;
    let (server_flags, flags) = options.deployment.split();
    let server = LocalServer::start(&place, &server_flags)?;
    let outcome = drive(&Site { place: place.beside(), flags }, server.uri(), &plans, options);
    outcome.and(server.finish())
}

fn drive(site: &Site, server: &str, plans: &[Plan], options: &Options) -> Result<()> {
    let control = Control::connect(site.open_control()?, server)?;
    let mut printer = Printer::new(options.format());
    control.reporting_failure(|| {
        for plan in plans {
            let team = Team::open(plan, Side::Client, |index, builder| site.open_for_run(&control, index, builder))?;
            control.send(&Note::Run(plan.clone()))?;
            let driver = driver::Driver::new(await_uris(&control, server, plan)?);
            let bar = printer.progress_bar(plan);
            bar.tick();
            let outcome = team.run(&control, &driver, || bar.set_position(driver.progress()));
            bar.finish_and_clear();
            printer.print(plan, &outcome?)?;
        }
        control.say_goodbye()
    })
}

/// Where each thread of the run that was just asked for is to connect.
fn await_uris(control: &Control, server: &str, plan: &Plan) -> Result<Vec<String>> {
    match control.receive()? {
        // The server may know the directory of a socket file by another path.
        Note::Ready(uris) if !place::is_file(server) => {
            ensure!(uris.len() == plan.threads, "the server gave {} URIs for {} threads", uris.len(), plan.threads);
            Ok(uris.iter().map(|uri| place::by_way_of(server, uri)).collect())
        }
        Note::Ready(_) | Note::Following => {
            (0..plan.threads).map(|thread| place::following(server, thread % plan.endpoint_count())).collect()
        }
        _ => bail!("the server did not answer with its URIs"),
    }
}

/// Each connection takes descriptors, and the usual soft limit is 1,024.
fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this is refused and descriptors do run out, the library's error names the limit.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
