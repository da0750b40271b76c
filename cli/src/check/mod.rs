//! `fabricci check`: tries what a program relies on, over a site's own hardware.
//!
//! A provider may hang or abort in any call. So the command's own process, the *supervisor*, never calls the library,
//! and every endpoint is in a worker process. The checks run side by side. There are three kinds of worker:
//!
//! - The *opener* opens the URI that the user gave, and describes its device. Between two hosts, the server's opener
//!   sends the responders' URIs to the client's opener.
//! - A *driver* runs one check: it gives orders to responders, and judges what happens.
//! - A *responder* carries out one driver's orders. Between two hosts, the responders are on the server.

mod addresses;
mod driver;
mod job;
mod opener;
mod orders;
mod process;
mod report;
mod responder;
mod supervisor;
mod worker;

use std::time::Duration;

use anyhow::Result;
use clap::{ArgGroup, Args};

use crate::common::security::SecurityFlags;
use supervisor::Supervisor;

pub const EXAMPLES: &str = "\
Examples:
  fabricci check ofi://efa/
  fabricci check --listen verbs://node1:5555
  fabricci check --connect verbs://node1:5555 --json";

#[derive(Args)]
#[command(group(ArgGroup::new("role").required(true).args(["uri", "listen", "connect", "parent"])))]
pub struct CheckOptions {
    /// Check between processes of this host, on the device of this address
    #[arg(value_name = "URI")]
    uri: Option<String>,
    /// Print this server's URI, serve one client's checks, and exit
    #[arg(long, value_name = "URI")]
    listen: Option<String>,
    /// Check against the server at URI
    #[arg(long, value_name = "URI")]
    connect: Option<String>,
    /// The client's own address [default: the one that faces the server]
    #[arg(long, value_name = "URI", conflicts_with_all = ["uri", "listen"])]
    bind: Option<String>,
    #[command(flatten)]
    security: SecurityFlags,
    /// Fail whatever has not ended by then. A server counts from its client's arrival
    #[arg(long, value_name = "SECONDS", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// Print one JSON object on each line
    #[arg(long)]
    json: bool,
    /// Be a worker of this process, and never outlive it
    #[arg(long, hide = true)]
    parent: Option<i32>,
}

pub fn run(options: &CheckOptions) -> Result<()> {
    let supervisor = Supervisor::new(Duration::from_secs(options.timeout.into()), options.security.clone());
    let report = match options {
        CheckOptions { uri: Some(uri), .. } => supervisor.check_locally(uri)?,
        CheckOptions { listen: Some(uri), .. } => supervisor.serve(uri)?,
        CheckOptions { connect: Some(uri), .. } => supervisor.check_against(uri, options.bind.as_deref())?,
        CheckOptions { parent, .. } => return worker::run(parent.expect("clap requires one of the four")),
    };
    report.print(options.json)?;
    report.outcome()
}
