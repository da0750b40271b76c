//! The worker at the URI that the user gave. It describes the device, and passes the responders' URIs to a client.

use anyhow::{Context, Result, ensure};
use fabricci::{Device, Endpoint, OwnedEvent, Transport};

use super::addresses::beside;
use super::job::{Check, DeviceDetails, ResponderUris, Update, read_from_supervisor, step, tell_supervisor};
use super::orders::{self, GREETING};
use crate::common::place::Place;
use crate::common::{greeting, uri};

pub fn send_uris(endpoint: &Endpoint) -> Result<()> {
    step("waiting for a client");
    let client = loop {
        let OwnedEvent::ConnectRequest(request) = greeting::next_server_event(endpoint, GREETING)? else { continue };
        if let Ok(inbox) = request.accept_inbox(0) {
            break inbox;
        }
    };
    tell_supervisor(&Update::ClientCame);
    step("telling the client where its peers are");
    Ok(client.connection().send_blocking(&serde_json::to_vec(&read_from_supervisor::<ResponderUris>()?)?)?)
}

pub fn receive_uris(endpoint: &Endpoint, server: &str) -> Result<()> {
    step("reaching the server");
    let message = orders::receive(&mut greeting::connect(endpoint, server, GREETING)?.inbox()?)?;
    let uris: ResponderUris = serde_json::from_slice(&message)?;
    let expected: usize = Check::ALL.map(Check::responders).iter().sum();
    ensure!(uris.len() == expected, "the server named {} peers, and not {expected}", uris.len());
    tell_supervisor(&Update::ResponderUris(uris));
    Ok(())
}

pub fn describe_device(endpoint: &Endpoint, asked: &Place) -> Result<()> {
    step("listing the devices");
    let transport: Transport = uri::transport_name(endpoint.uri()).context("the endpoint has no URI")?.parse()?;
    let provider = uri::provider(endpoint.uri());
    let mut devices = fabricci::devices()?;
    devices.retain(|device| device.transport() == transport && uri::provider(&device.uri()) == provider);
    let device = find_device(&devices, endpoint, asked);
    let libfabric = (!matches!(transport, Transport::Sm | Transport::Tcp)).then(fabricci::libfabric).transpose()?;
    tell_supervisor(&Update::Device(DeviceDetails {
        transport: Some(transport.to_string()),
        provider: provider.or_else(|| devices.first()?.provider().map(Into::into)),
        device: device.map(|device| device.name().into()),
        libfabric: libfabric.map(|library| format!("{}.{}", library.version.0, library.version.1)),
        capabilities: device.map(|device| device.capabilities().iter().map(|&name| name.into()).collect()),
    }));
    Ok(())
}

/// The device that has the endpoint's IP address, or the name that was asked for. A provider that does not use IP
/// addresses takes its first device if none is named.
fn find_device<'a>(devices: &'a [Device], endpoint: &Endpoint, asked: &Place) -> Option<&'a Device> {
    let name = match asked {
        Place::At(asked) if uri::provider(asked).is_some() => uri::split(asked).1,
        _ => "",
    };
    let address = beside(endpoint.uri(), 0);
    let found = devices.iter().find(|device| beside(&device.uri(), 0) == address || device.name() == name);
    found.or(devices.first().filter(|_| name.is_empty() && !address.ends_with(":0")))
}
