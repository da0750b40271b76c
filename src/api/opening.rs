//! From a builder's settings, and its device's, to an open endpoint.

use std::time::Instant;

use super::{Builder, Endpoint, Progress};
use crate::config::{Deployment, MAX_FLOWS};
use crate::device::{Device, devices};
use crate::error::{Error, Result};
use crate::link::{Layout, Links};
use crate::protocol::{DEFAULT_MAX_MESSAGE, MAX_SEND_SIZE, Protocol};
use crate::runtime;
use crate::uri::{self, Address, MAX_URI, Transport};

/// More sockets reach a higher rate where each is capped, and cost descriptors and the kernel's buffers.
const DEFAULT_FLOWS: usize = 4;

impl Builder {
    /// Opens the endpoint on the chosen device. With none it takes the default device, and also reaches other
    /// such endpoints of this host and user through shared memory.
    ///
    /// On `tcp` and `sock`, connections leave from whichever address the kernel picks, unless the program chose the
    /// device or the configuration file names its address.
    pub fn open(mut self) -> Result<Endpoint> {
        let device = match self.device.take() {
            Some(device) => device,
            None => default_device(self.security.certificates.is_some())?,
        };
        self.device = Some(device.clone());
        let (mut address, mut further) = (device.address.clone(), device.further_addresses());
        loop {
            match (self.clone().open_at(&address, device.any_source), further.next()) {
                (Err(Error::AddressInUse { uri }), Some(next)) if uri == address.to_string() => address = next,
                (opened, _) => return opened,
            }
        }
    }

    /// Opens the endpoint at `uri`. Port 0, or `sm://` with no name, picks a free address.
    pub fn bind(self, uri: &str) -> Result<Endpoint> {
        let address = Address::resolve(uri)?;
        let ip = |address: &Address| address.sockets().first().map(|socket| socket.ip());
        // A device's own URI with another port names no address that the device does not.
        let any_source =
            self.device.as_ref().is_some_and(|device| device.any_source && ip(&device.address) == ip(&address));
        self.open_at(&address, any_source)
    }

    /// Opens a client's endpoint: one on the transport of `peer`, at a free address of the interface that leads there.
    pub fn facing(self, peer: &str) -> Result<Endpoint> {
        let peer = Address::resolve(peer)?;
        // On `sock` that opens a UDP port on every interface, which a peer with one address gives no cause for.
        let any_source = !matches!(peer, Address::Socket(Transport::Sock, _));
        self.open_at(&peer.facing()?, any_source)
    }

    fn open_at(mut self, address: &Address, any_source: bool) -> Result<Endpoint> {
        crate::config::start_logging();
        let _span = tracing::info_span!("open", %address).entered();
        let device = self.device.as_ref();
        if let Some(device) = device.filter(|device| device.transport() != address.transport()) {
            let reason = format!("the device {} is a {} device", device.name(), device.transport());
            return Err(Error::InvalidUri { uri: address.to_string(), reason });
        }
        let max_send_size =
            self.max_send_size.or(device.map(|device| device.max_send_size)).unwrap_or(DEFAULT_MAX_MESSAGE);
        Error::check_size("max_send_size", max_send_size, MAX_SEND_SIZE)?;
        self.settings.max_send_size = max_send_size;
        self.settings.has_background = self.progress == Progress::Background;
        self.settings.check()?;

        let of_device = device.map(|device| device.deployment.clone()).unwrap_or_default();
        let flows = self.flows.or(of_device.flows).unwrap_or(DEFAULT_FLOWS);
        if !(1..=MAX_FLOWS).contains(&flows) {
            return Err(Error::invalid(format!("flows is {flows}: use 1 to {MAX_FLOWS}")));
        }
        let addresses = self.addresses(address, &of_device)?;
        let links = Links::open(&Layout {
            tls: self.security.apply(device, &addresses, &mut self.settings)?,
            addresses,
            any_source,
            same_host: self.same_host.or(of_device.same_host).unwrap_or(false),
            dial_only: self.dial_only,
            any_user: self.any_user,
            max_send_size,
            mtu: device.and_then(|device| device.mtu),
            flows,
        })?;
        let uris: Vec<_> = links.listeners().map(Address::to_string).collect();
        uris.iter().for_each(|uri| tracing::info!(uri, "listening"));
        let advertise = self.advertise.or(of_device.advertise).filter(|_| !self.dial_only);
        self.settings.advertises = advertise.is_some();
        let uri = match advertise {
            Some(text) => advertised(&text, &links)?,
            None => uris.first().cloned().unwrap_or_default(),
        };
        let protocol = Protocol::new(links, uri.clone(), self.settings, Instant::now());
        let shared = runtime::start(protocol, self.spin, self.progress == Progress::Background)?;
        Ok(Endpoint::from_parts(shared, uri, uris))
    }

    /// `first`, the program's further listeners, and the device's socket file unless the program has one of its own.
    fn addresses(&self, first: &Address, of_device: &Deployment) -> Result<Vec<Address>> {
        if self.dial_only && (!self.also.is_empty() || self.advertise.is_some()) {
            return Err(Error::invalid("an endpoint with dial_only has no listener: drop also_listen and advertise"));
        }
        let also = self.also.iter().map(|uri| Address::resolve(uri));
        let mut all = [Ok(first.clone())].into_iter().chain(also).collect::<Result<Vec<_>>>()?;
        if !all.iter().any(|address| matches!(address, Address::Ipc(_))) {
            all.extend(of_device.ipc.clone());
        }
        Ok(all)
    }
}

/// The first device that is up, as an endpoint that names no device uses it.
fn default_device(has_certificates: bool) -> Result<Device> {
    let all = devices()?;
    let has_shared_memory = all.iter().any(|device| device.transport() == Transport::Sm);
    let mut device = all.into_iter().find(Device::is_up).ok_or_else(|| Error::Unavailable {
        what: "a default device".into(),
        reason: "no device is configured and up".into(),
    })?;
    // On shared memory a peer would have no identity.
    let has_certificates = has_certificates || device.deployment.certificates().is_some();
    device.deployment.same_host.get_or_insert(has_shared_memory && !has_certificates);
    // Only a section has settings, and it says for itself whether it names an address.
    let discovered = device.settings().next().is_none();
    device.any_source |= discovered;
    Ok(device)
}

/// Checks that `text` could lead to one of the links, and puts that one's port in the place of a 0.
fn advertised(text: &str, links: &Links) -> Result<String> {
    let wrong = |reason| Error::InvalidUri { uri: text.into(), reason };
    let parsed = uri::parse(text)?.dialable().map_err(wrong)?;
    let transport = parsed.transport();
    let listener = links.listeners().find(|address| address.transport() == transport);
    let listener = listener.ok_or_else(|| wrong(format!("this endpoint does not listen on {transport}")))?;
    let mut uri = parsed.to_string();
    if let (Some(start), Some(bound)) = (uri.strip_suffix(":0"), listener.known_sockets().first()) {
        uri = format!("{start}:{}", bound.port());
    }
    Error::check_size("advertised URI", uri.len(), MAX_URI).map(|()| uri)
}
