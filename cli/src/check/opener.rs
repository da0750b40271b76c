//! The worker at the URI that the user gave. It names the device, and between two hosts carries the roster.

use anyhow::{Context, Result, bail, ensure};
use fabricci::{Attribute, Device, Endpoint, Inbox, OwnedEvent, Transport};

use super::job::{self, Check, ResponderUris, Update};
use super::orders::{self, GREETING};
use super::place::{self, Place};
use super::worker::{read_from_supervisor, step, tell_supervisor};

pub fn send_responder_uris(endpoint: &Endpoint) -> Result<()> {
    step("waiting for a client");
    let client = loop {
        match endpoint.wait_event() {
            OwnedEvent::ConnectRequest(request) => {
                if let Some(Ok(inbox)) = orders::screen(request)?.map(|request| request.accept_inbox(0)) {
                    break inbox;
                }
            }
            OwnedEvent::DeviceFailed { error, .. } => bail!(error),
            _ => {}
        }
    };
    tell_supervisor(&Update::ClientCame);
    step("telling the client where its peers are");
    Ok(client.connection().send_blocking(&serde_json::to_vec(&read_from_supervisor::<ResponderUris>()?)?)?)
}

pub fn receive_responder_uris(endpoint: &Endpoint, server: &str) -> Result<()> {
    step("reaching the server");
    let responder_uris: ResponderUris = serde_json::from_slice(&orders::receive(&mut connect(endpoint, server)?)?)?;
    let expected: usize = Check::ALL.map(Check::responders).iter().sum();
    ensure!(responder_uris.len() == expected, "the server named {} peers, and not {expected}", responder_uris.len());
    tell_supervisor(&Update::ResponderUris(responder_uris));
    Ok(())
}

/// Connects to a server's opener or to a responder. Neither says anything before it is asked, but for the roster.
pub fn connect(endpoint: &Endpoint, uri: &str) -> Result<Inbox> {
    let connection = endpoint.connect_blocking(uri, GREETING.as_bytes(), Attribute::ReliableOrdered, 0, None)?;
    Ok(connection.inbox()?)
}

pub fn describe(endpoint: &Endpoint, asked: &Place) -> Result<()> {
    step("listing the devices");
    let scheme = endpoint.uri().split("://").next().context("the endpoint has no URI")?;
    let transport = if place::socket_file(endpoint.uri()).is_some() { Transport::Sm } else { scheme.parse()? };
    let provider = place::provider_and_address(endpoint.uri()).map(|(provider, _)| provider);
    let mut devices = fabricci::devices()?;
    devices.retain(|device| {
        let uri = device.uri();
        device.transport() == transport && place::provider_and_address(&uri).map(|(provider, _)| provider) == provider
    });
    let device = find(&devices, endpoint, asked);
    let libfabric = (!matches!(transport, Transport::Sm | Transport::Tcp)).then(fabricci::libfabric).transpose()?;
    tell_supervisor(&Update::Device(job::Device {
        transport: Some(transport.to_string()),
        provider: provider.or_else(|| devices.first()?.provider()).map(Into::into),
        device: device.map(|device| device.name().into()),
        libfabric: libfabric.map(|library| format!("{}.{}", library.version.0, library.version.1)),
        capabilities: device.map(|device| device.capabilities().iter().map(|&name| name.into()).collect()),
    }));
    Ok(())
}

/// The device that has the endpoint's IP address, or the name that was asked for. A provider that has addresses of its own
/// takes its first device if none is named.
fn find<'a>(devices: &'a [Device], endpoint: &Endpoint, asked: &Place) -> Option<&'a Device> {
    let name = match asked {
        Place::At(uri) => place::provider_and_address(uri).map_or("", |(_, name)| name),
        Place::Facing(_) => "",
    };
    let home = place::beside(endpoint.uri(), 0);
    let is_it = |device: &&Device| place::beside(&device.uri(), 0) == home || device.name() == name;
    devices.iter().find(is_it).or_else(|| devices.first().filter(|_| name.is_empty() && !home.ends_with(":0")))
}
