//! One side's endpoints as the flags describe them: the control endpoint, and those of each run beside it.

use std::ffi::OsString;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use fabricci::{Attribute, Builder, Device, Endpoint, OwnedEvent, Transport};

use super::control::{self, Control};
use super::transport::free_beside;
use crate::common::place::{Place, first_device};
use crate::common::security::SecurityFlags;
use crate::common::uri;

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Deployment")]
pub struct Deployment {
    /// Listen here too, such as ipc:///run/perf/socket; may be repeated. With --local, it is for the server
    #[arg(long, value_name = "URI")]
    also_listen: Vec<String>,
    /// Keep an idle client connected to each address of --also-listen during a run
    #[arg(long, requires = "also_listen")]
    idle_client: bool,
    /// Use shared memory if the other side is on this host and gives this flag too
    #[arg(long)]
    same_host: bool,
    /// Print this URI. Runs then use the ports that follow the server's, which must be forwarded alike
    #[arg(long, value_name = "URI", requires = "listen")]
    advertise: Option<String>,
    #[command(flatten)]
    security: SecurityFlags,
    /// The most sockets for one tcp connection's bulk data; the lower of the two sides' limits holds [default: 4]
    #[arg(long, value_name = "N")]
    flows: Option<usize>,
}

impl Deployment {
    /// Splits the flags of `--local` into the server's command line and the client's own.
    pub fn split(&self) -> (Vec<OsString>, Self) {
        let listeners = self.also_listen.iter().flat_map(|uri| ["--also-listen".into(), uri.into()]);
        let security = self.security.to_arguments();
        let flows = self.flows.iter().flat_map(|count| ["--flows".into(), count.to_string().into()]);
        let switches = [self.same_host.then_some("--same-host"), self.idle_client.then_some("--idle-client")];
        let flags = listeners.chain(security).chain(flows).chain(switches.into_iter().flatten().map(Into::into));
        (flags.collect(), Self { also_listen: Vec::new(), idle_client: false, ..self.clone() })
    }
}

pub struct EndpointFactory {
    pub place: Place,
    pub flags: Deployment,
}

impl EndpointFactory {
    /// Adds the settings that all of this side's endpoints share.
    fn configure(&self, builder: Builder) -> Builder {
        let builder = self.flags.flows.into_iter().fold(builder, Builder::flows);
        self.flags.security.apply(builder)
    }

    pub fn open_control(&self) -> Result<Endpoint> {
        let mut builder = self.configure(control::settings());
        builder = self.flags.also_listen.iter().fold(builder, |builder, uri| builder.also_listen(uri));
        if let Some(uri) = &self.flags.advertise {
            builder = builder.advertise(uri);
        }
        self.place.open(if self.flags.same_host { builder.same_host(true) } else { builder })
    }

    /// Opens a run's endpoint number `index`, which listens beside each address of the control endpoint.
    pub fn open_for_run(&self, control: &Control, index: usize, builder: Builder) -> Result<Endpoint> {
        let endpoint = self.open_beside(control, index, builder)?;
        if self.flags.idle_client {
            for uri in &endpoint.uris()[1..=self.flags.also_listen.len()] {
                self.add_idle_client(&endpoint, uri).with_context(|| format!("cannot keep an idle client on {uri}"))?;
            }
        }
        Ok(endpoint)
    }

    /// Connects a new endpoint to `server` at `uri`. The new endpoint sleeps until the server closes.
    fn add_idle_client(&self, server: &Endpoint, uri: &str) -> Result<()> {
        const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
        let client = self.configure(Endpoint::builder().dial_only(true)).facing(uri)?;
        client.connect(uri, b"", Attribute::ReliableOrdered, 0, Some(CONNECT_TIMEOUT))?;
        thread::Builder::new()
            .name("perf-idle".into())
            .spawn(move || while let OwnedEvent::Connect { result: Ok(_), .. } = client.wait_event() {})?;
        loop {
            match server.wait_event_timeout(CONNECT_TIMEOUT).context("it did not connect")? {
                OwnedEvent::ConnectRequest(request) => request.accept(0),
                OwnedEvent::Accept { result, .. } => return Ok(result.map(drop)?),
                _ => {}
            }
        }
    }

    fn open_beside(&self, control: &Control, index: usize, builder: Builder) -> Result<Endpoint> {
        let (bound, forwarded) = (control.endpoint().uris(), is_forwarded(control));
        let beside = |given: &str, bound: &str| match forwarded || uri::socket_file(bound).is_some() {
            true => uri::following(&uri::with_host_of(given, bound), index),
            false => Ok(free_beside(given)),
        };
        let mut builder = self.configure(builder).same_host(control.transport() == Transport::Sm);
        // A configuration file may have added a listener to those of the flags.
        for (given, bound) in self.flags.also_listen.iter().map(Some).chain([None]).zip(&bound[1..]) {
            builder = builder.also_listen(&beside(given.unwrap_or(bound), bound)?);
        }
        let device = match &self.place {
            Place::At(uri) => return Ok(builder.bind(&beside(uri, &bound[0])?)?),
            Place::Facing(_) => return self.place.open(builder),
            Place::Configured(transport) => first_device(*transport)?,
            Place::Default => fabricci::devices()?.into_iter().find(Device::is_up).context("no device is up")?,
        };
        if self.place == Place::Default && !forwarded && device.settings().all(|(key, _)| key != "port") {
            return Ok(builder.open()?);
        }
        Ok(builder.device(&device).bind(&beside(&device.uri(), &bound[0])?)?)
    }
}

/// Whether clients may come through forwarded ports, so that a run cannot use free ones.
pub fn is_forwarded(control: &Control) -> bool {
    control.endpoint().uris().iter().all(|uri| uri != control.endpoint().uri())
}

/// Of the URIs of a run's endpoint, the one with the transport of the control connection.
pub fn uri_for(control: &Control, endpoint: &Endpoint) -> String {
    let scheme = format!("{}://", control.transport());
    endpoint.uris().iter().find(|uri| uri.starts_with(&scheme)).unwrap_or(&endpoint.uris()[0]).clone()
}
