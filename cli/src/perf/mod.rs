//! `fabricci perf`: the client's and the server's steps through a series of runs.
//!
//! The two agree on each run over a control connection. A run has endpoints of its own, so that the client's
//! settings hold on both sides, and the control endpoint sleeps while the run is measured.

mod options;
mod plan;
mod report;
mod run;
mod setup;

use std::io::{self, Write};

use anyhow::{Context, Result, bail, ensure};
use fabricci::Transport;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::common::place::Place;
use crate::common::{child, uri};
pub use options::{EXAMPLES, PerfOptions};
use plan::{Plan, Side};
use report::Printer;
use run::team::Team;
use run::{client::Client, server::Server};
use setup::control::{Control, ControlMessage};
use setup::endpoints::{self, EndpointFactory};
use setup::local_server;
use setup::transport::{TransportChoice, check_agreement, free_beside};

/// Serves one client's runs.
pub fn serve(options: &PerfOptions) -> Result<()> {
    if let Some(parent) = options.parent {
        child::die_with_parent(parent, "client")?;
    }
    raise_descriptor_limit();
    let place = match (options.listen.as_ref().and_then(Option::as_deref), &options.transport) {
        (Some(uri), transport) => {
            check_agreement(uri, transport.as_ref())?;
            Place::At(uri.into())
        }
        (None, Some(transport)) => transport.place()?,
        (None, None) => Place::Default,
    };
    let factory = EndpointFactory { place, flags: options.deployment.clone() };
    let endpoint = factory.open_control()?;
    writeln!(io::stdout(), "{}", endpoint.uri())?;
    let control = Control::accept(endpoint)?;
    control.reporting_failure(|| {
        loop {
            match control.receive()? {
                ControlMessage::Run(plan) => respond(&control, &factory, &plan)?,
                ControlMessage::Goodbye => return Ok(()),
                other => bail!("the client sent {other:?} where a run was due"),
            }
        }
    })
}

fn respond(control: &Control, factory: &EndpointFactory, plan: &Plan) -> Result<()> {
    plan.check().context("the client's parameters are wrong")?;
    let team = Team::open(plan, Side::Server, |index, builder| factory.open_for_run(control, index, builder))?;
    let uris = team.endpoints().map(|endpoint| endpoints::uri_for(control, endpoint)).collect();
    let is_forwarded = endpoints::is_forwarded(control);
    control.send(&if is_forwarded { ControlMessage::Following } else { ControlMessage::Ready(uris) })?;
    team.run(control, &Server, || {}).map(drop)
}

/// Makes the runs that the options ask for, and prints each.
pub fn measure(options: &PerfOptions) -> Result<()> {
    let plans = options.plans()?;
    raise_descriptor_limit();
    if let Some(uri) = &options.connect {
        check_agreement(uri, options.transport.as_ref())?;
        let place = match (&options.bind, &options.transport) {
            (Some(bind), _) => Place::At(bind.clone()),
            (None, Some(TransportChoice::Default)) => Place::Default,
            (None, _) => Place::Facing(uri.clone()),
        };
        return drive(&EndpointFactory { place, flags: options.deployment.clone() }, uri, &plans, options);
    }
    let server_uri = options.transport.clone().unwrap_or(TransportChoice::Named(Transport::Sm)).local_uri()?;
    let (server_flags, flags) = options.deployment.split();
    let (server, printed_uri) = local_server::start(server_uri.as_deref(), &server_flags)?;
    let place = server_uri.map_or(Place::Default, |uri| Place::At(free_beside(&uri)));
    let outcome = drive(&EndpointFactory { place, flags }, &printed_uri, &plans, options);
    outcome.and(local_server::await_exit(server))
}

fn drive(factory: &EndpointFactory, server: &str, plans: &[Plan], options: &PerfOptions) -> Result<()> {
    let control = Control::connect(factory.open_control()?, server)?;
    let mut printer = Printer::new(options.format());
    control.reporting_failure(|| {
        for plan in plans {
            let team = Team::open(plan, Side::Client, |index, builder| factory.open_for_run(&control, index, builder))?;
            control.send(&ControlMessage::Run(plan.clone()))?;
            let client = Client::new(await_uris(&control, server, plan)?);
            let bar = printer.progress_bar(plan);
            bar.tick();
            let outcome = team.run(&control, &client, || bar.set_position(client.progress()));
            bar.finish_and_clear();
            printer.print(plan, &outcome?)?;
        }
        control.say_goodbye()
    })
}

/// Waits for the server's answer to `Run`, and returns the URI that each client thread connects to.
fn await_uris(control: &Control, server: &str, plan: &Plan) -> Result<Vec<String>> {
    match control.receive()? {
        // The server may know the directory of a socket file by another path.
        ControlMessage::Ready(uris) if uri::socket_file(server).is_none() => {
            ensure!(uris.len() == plan.threads, "the server gave {} URIs for {} threads", uris.len(), plan.threads);
            Ok(uris.iter().map(|uri| uri::with_host_of(server, uri)).collect())
        }
        ControlMessage::Ready(_) | ControlMessage::Following => {
            (0..plan.threads).map(|thread| uri::following(server, thread % plan.endpoint_count())).collect()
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
