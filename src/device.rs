//! The devices that an endpoint can be opened on.

use std::cmp::Reverse;
use std::net::SocketAddr;

use crate::config::{self, DEFAULT_PRIORITY, Deployment, Filter, Section, SmNames};
use crate::error::{Error, Result};
use crate::gpu::GpuKind;
use crate::host;
use crate::link::{Interface, fabric, shm, tcp};
use crate::protocol::DEFAULT_MAX_MESSAGE;
use crate::uri::{self, Address, HostPort, Transport};

/// The most that IP, UDP and the link add to an unreliable message.
const DATAGRAM_HEADERS: usize = 64;

/// One transport on one interface or adapter, or shared memory.
#[derive(Clone, Debug)]
pub struct Device {
    name: String,
    /// Where an endpoint listens unless told otherwise.
    pub(crate) address: Address,
    pub(crate) max_send_size: usize,
    pub(crate) mtu: Option<usize>,
    /// It is a section with neither `ip` nor `interface`, so the address is our choice and not the user's.
    pub(crate) any_source: bool,
    pub(crate) deployment: Deployment,
    interface: Option<Interface>,
    sm: SmNames,
    priority: u8,
    settings: Vec<(String, String)>,
}

impl Device {
    pub(crate) fn shared_memory() -> Self {
        Self {
            name: "sm".into(),
            address: Address::Sm(String::new()),
            max_send_size: DEFAULT_MAX_MESSAGE,
            mtu: None,
            any_source: false,
            deployment: Deployment::default(),
            interface: None,
            sm: SmNames::default(),
            priority: DEFAULT_PRIORITY,
            settings: Vec::new(),
        }
    }

    fn network(interface: Interface) -> Self {
        let (name, address) = (interface.name.clone(), interface.address.clone());
        Self { name, address, interface: Some(interface), ..Self::shared_memory() }
    }

    /// The device that a section describes. `candidates` are the interfaces that have its transport.
    fn configured(section: &Section, candidates: &[&Interface]) -> Result<Self, String> {
        let mut device = match section.transport {
            Some(Transport::Sm) => Self::shared_memory(),
            Some(Transport::Ofi) => Self::network(candidates[0].clone()),
            _ => Self::network(choose(section, candidates)?.clone()),
        };
        match &mut device.address {
            Address::Sm(_) if section.sm != SmNames::default() => {
                let uri = format!("sm://{}", section.sm.name(None, None));
                device.address = Address::resolve(&uri).map_err(|error| error.to_string())?;
            }
            Address::Socket(_, socket) => {
                *socket = host::with_port(section.ip.unwrap_or(*socket), section.port);
            }
            _ => {}
        }
        Ok(Self {
            name: section.name.clone(),
            max_send_size: section.mss.unwrap_or(DEFAULT_MAX_MESSAGE),
            mtu: section.mtu,
            any_source: section.ip.is_none() && section.interface.is_none(),
            deployment: section.deployment.clone(),
            sm: section.sm.clone(),
            priority: section.priority,
            settings: section.pairs.clone(),
            ..device
        })
    }

    /// Where to listen if `address` is taken: a configured `sm` device numbers its endpoints upwards.
    pub(crate) fn further_addresses(&self) -> impl Iterator<Item = Address> {
        let first = matches!(&self.address, Address::Sm(name) if !name.is_empty()).then(|| self.sm.id.unwrap_or(0));
        let ids = first.into_iter().flat_map(|first| (first..=u32::MAX).skip(1));
        ids.map(|id| Address::Sm(self.sm.name(None, Some(id))))
    }

    /// Its section's name in the configuration file. Without a file, the network interface's name, or `sm`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its transport.
    pub fn transport(&self) -> Transport {
        self.address.transport()
    }

    /// The URI that an endpoint on it binds. Port 0 or an empty name stands for a free one.
    pub fn uri(&self) -> String {
        self.address.to_string()
    }

    /// The URI to bind for a CCI service: a port, or on `sm` two numbers as `N/M`. Other text gives a URI that
    /// picks a free address.
    ///
    /// # Errors
    /// The port is over 65535.
    pub fn uri_at(&self, service: &str) -> Result<String> {
        let service = service.trim();
        let mut address = self.address.clone();
        match &mut address {
            Address::Sm(name) => {
                let numbers = service.split_once('/').and_then(|(pid, id)| pid.parse().ok().zip(id.parse().ok()));
                *name = numbers.map(|(pid, id)| self.sm.name(Some(pid), Some(id))).unwrap_or_default();
            }
            Address::Socket(_, socket) => socket.set_port(port(service)?),
            Address::Ofi { address, .. } => {
                if let Some((host, _)) = address.rsplit_once(':').filter(|_| uri::host_and_port(address).is_some()) {
                    *address = format!("{host}:{}", port(service)?);
                }
            }
            Address::Ipc(_) | Address::Several(..) => {}
        }
        Ok(address.to_string())
    }

    /// Its priority, from 0 to 100: 50 unless the configuration file says otherwise.
    pub fn priority(&self) -> u8 {
        self.priority
    }

    /// Every key and value of its section in the configuration file, in order. Keys are in lower case.
    pub fn settings(&self) -> impl Iterator<Item = (&str, &str)> {
        self.settings.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// The libfabric provider behind it. `sm` and `tcp` have none.
    pub fn provider(&self) -> Option<&str> {
        self.interface.as_ref()?.provider.as_deref()
    }

    /// What it can do, as libfabric's capability names in lower case, such as `msg`, `rma` and `hmem`.
    pub fn capabilities(&self) -> &[&'static str] {
        self.interface.as_ref().map_or(&["msg", "rma"], |interface| &interface.capabilities)
    }

    /// Checks that its adapter offers to read and write a kind of GPU's memory by itself. If not, regions on such a GPU still
    /// work, and their bytes are staged through the host's memory. [`gpus`](crate::gpus) says whether there are any, and
    /// [`Region::gpu_direct`](crate::Region::gpu_direct) whether the adapter has taken one.
    ///
    /// # Errors
    /// [`Error::Unavailable`] says why it does not.
    pub fn gpu_direct(&self, kind: GpuKind) -> Result<()> {
        let verdict = match (&self.interface, kind) {
            (Some(interface), GpuKind::Cuda) => interface.gpu_direct.clone(),
            (None, _) => Err("shared memory is the host's".into()),
        };
        verdict.map_err(|reason| Error::Unavailable { what: format!("direct access to {kind} memory"), reason })
    }

    /// Whether it can carry traffic.
    pub fn is_up(&self) -> bool {
        self.interface.as_ref().is_none_or(|interface| interface.up)
    }

    /// The largest message that every kind of connection on it carries, in bytes.
    pub fn max_send_size(&self) -> usize {
        let datagram = self.interface.as_ref().and_then(|interface| interface.max_datagram);
        let datagram = datagram.map(|limit| self.mtu.map_or(limit, |mtu| limit.min(mtu - DATAGRAM_HEADERS)));
        datagram.map_or(self.max_send_size, |limit| limit.min(self.max_send_size))
    }

    /// Its speed in bits a second, if known.
    pub fn rate(&self) -> Option<u64> {
        self.interface.as_ref()?.rate
    }

    /// Its PCI domain, bus, device and function, if known.
    pub fn pci(&self) -> Option<[u32; 4]> {
        self.interface.as_ref()?.pci
    }
}

fn port(service: &str) -> Result<u16> {
    if service.is_empty() || !service.bytes().all(|byte| byte.is_ascii_digit()) {
        return Ok(0);
    }
    service.parse().map_err(|_| Error::invalid(format!("the port {service} is over 65535")))
}

/// The best of the candidates that fits a section's `interface` and `ip`.
fn choose<'a>(section: &Section, candidates: &[&'a Interface]) -> Result<&'a Interface, String> {
    let ip_of = |interface: &Interface| match interface.address {
        Address::Socket(_, socket) => Some(socket.ip()),
        _ => None,
    };
    let zone = match section.ip {
        Some(SocketAddr::V6(socket)) => host::interface_name(socket.scope_id()),
        _ => None,
    };
    let fits = |interface: &&Interface| {
        let has_ip = match (section.ip.map(|socket| socket.ip()), ip_of(interface)) {
            (None, _) => true,
            (Some(_), None) => false,
            (Some(_), Some(_)) if zone.is_some() => zone.as_ref() == Some(&interface.name),
            // A loopback interface answers on addresses that it does not list.
            (Some(ip), Some(its)) => ip == its || ip.is_unspecified() || ip.is_loopback() && its.is_loopback(),
        };
        has_ip && section.interface.as_ref().is_none_or(|name| *name == interface.name)
    };
    // Link-local addresses are not listed, nor are those that were added to the loopback interface.
    let is_unlisted = || match (&zone, &section.interface) {
        (Some(zone), interface) => interface.as_ref().is_none_or(|name| name == zone),
        (None, None) => section.transport != Some(Transport::Verbs) && section.ip.is_some_and(host::is_own),
        (None, Some(_)) => false,
    };
    let unlisted = || candidates.last().copied().filter(|_| is_unlisted());
    candidates.iter().copied().find(fits).or_else(unlisted).ok_or_else(|| {
        let asked = section.pairs.iter().filter(|(key, _)| key == "ip" || key == "interface");
        let asked: Vec<_> = asked.map(|(key, value)| format!("{key} = {value}")).collect();
        let known: Vec<_> = candidates.iter().map(|known| format!("{} at {}", known.name, known.address)).collect();
        format!("no interface fits {}: this host has {}", asked.join(" and "), known.join(", "))
    })
}

/// What an `ofi` section names, if libfabric has that provider.
fn provider(section: &Section, interfaces: &[Interface]) -> Option<Interface> {
    let provider = section.provider.clone()?;
    let listed =
        interfaces.iter().find(|it| it.address.transport() == Transport::Ofi && it.provider == section.provider);
    if listed.is_some() && section.ip.is_none() {
        return listed.cloned();
    }
    let present = fabric::library().ok()?.providers;
    let address = section.ip.map(|ip| HostPort(host::with_port(ip, section.port)).to_string()).unwrap_or_default();
    provider.split(';').all(|part| present.iter().any(|name| name == part)).then(|| Interface {
        name: section.name.clone(),
        address: Address::Ofi { provider: provider.clone(), address },
        provider: Some(provider.clone()),
        capabilities: vec!["msg"],
        up: true,
        rate: None,
        pci: None,
        max_datagram: None,
        gpu_direct: Err("the provider lists no such device".into()),
    })
}

/// Lists the devices, the default first and the rest by priority.
///
/// They are the sections of the file that `CCI_CONFIG` names. Without it there is one for each transport and
/// network interface, then `sm`. `CCI_CTP` narrows either list. Without libfabric there are only `tcp` and `sm`:
/// [`libfabric`] says why.
///
/// ```
/// for device in fabricci::devices()? {
///     println!("{} {}", device.name(), device.uri());
/// }
/// # Ok::<_, fabricci::Error>(())
/// ```
///
/// # Errors
/// [`Error::Config`] if the file or `CCI_CTP` is wrong, or leaves no device.
pub fn devices() -> Result<Vec<Device>> {
    config::start_logging();
    let filter = Filter::from_environment()?;
    match config::from_environment()? {
        Some((origin, sections)) => from_file(&origin, &sections, &filter),
        None => discover(&filter),
    }
}

/// The interfaces of the `wanted` transports and perhaps of others, with the error if libfabric is missing. libfabric is
/// loaded only for a transport that needs it.
fn interfaces(wanted: impl Iterator<Item = Transport> + Clone) -> Result<(Vec<Interface>, Option<Error>)> {
    let needs_libfabric = wanted.clone().any(|transport| !matches!(transport, Transport::Sm | Transport::Tcp));
    let (mut all, missing) = match needs_libfabric.then(fabric::interfaces).transpose() {
        Err(error @ Error::Unavailable { .. }) => {
            tracing::info!(%error, "only tcp and shared memory are available");
            (Vec::new(), Some(error))
        }
        other => (other?.unwrap_or_default(), None),
    };
    if wanted.into_iter().any(|transport| transport == Transport::Tcp) {
        let after_verbs = all.partition_point(|interface| interface.address.transport() == Transport::Verbs);
        all.splice(after_verbs..after_verbs, tcp::interfaces()?);
    }
    Ok((all, missing))
}

fn discover(filter: &Filter) -> Result<Vec<Device>> {
    let (interfaces, missing) = interfaces(Transport::ALL.into_iter().filter(|&transport| filter.keeps(transport)))?;
    let all = interfaces.into_iter().map(Device::network).chain([Device::shared_memory()]);
    let devices: Vec<_> = all.filter(|device| filter.keeps(device.transport())).collect();
    if devices.is_empty() {
        let cause = missing.map(|error| format!(": {error}")).unwrap_or_default();
        return Err(Error::Config { origin: "CCI_CTP".into(), reason: format!("it leaves no device here{cause}") });
    }
    Ok(devices)
}

fn from_file(origin: &str, sections: &[Section], filter: &Filter) -> Result<Vec<Device>> {
    let wrong = |reason| Error::Config { origin: origin.into(), reason };
    let named = sections.iter().filter_map(|section| section.transport);
    let (interfaces, missing) = interfaces(named.filter(|&transport| filter.keeps(transport)))?;
    let (mut devices, mut first_skip) = (Vec::new(), None);
    for section in sections {
        let has_transport = |interface: &&Interface| Some(interface.address.transport()) == section.transport;
        let provider = filter.keeps(Transport::Ofi).then(|| provider(section, &interfaces)).flatten();
        let candidates: Vec<_> = match section.transport {
            Some(Transport::Ofi) => provider.iter().collect(),
            _ => interfaces.iter().filter(has_transport).collect(),
        };
        let cause = match (section.transport, &missing) {
            (None, _) => format!("the transports are {}", Transport::ALL.map(Transport::name).join(", ")),
            (Some(transport), _) if !filter.keeps(transport) => "CCI_CTP leaves it out".into(),
            (Some(transport), _) if transport == Transport::Sm || !candidates.is_empty() => {
                let device = Device::configured(section, &candidates);
                devices.push((section.default, device.map_err(|cause| wrong(format!("{section}: {cause}")))?));
                continue;
            }
            (Some(transport), Some(error)) if transport != Transport::Tcp => error.to_string(),
            _ => "this host has no device for it".into(),
        };
        let skip = format!("{section}: the transport {:?} is not available: {cause}", section.transport_name());
        tracing::warn!("{origin}: skipping {skip}");
        first_skip.get_or_insert(skip);
    }
    if let Some(skip) = first_skip.filter(|_| devices.is_empty()) {
        return Err(wrong(format!("no section is usable: {skip}")));
    }
    devices.sort_by_key(|(default, device)| Reverse((device.is_up(), *default, device.priority)));
    Ok(devices.into_iter().map(|(_, device)| device).collect())
}

/// The libfabric that this process uses.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Libfabric {
    /// Its major and minor version.
    pub version: (u16, u16),
    /// The providers that work on this machine.
    pub providers: Vec<String>,
}

impl Libfabric {
    /// The providers that a transport could use but that give no device here, each with the requirement that it fails.
    /// Like [`devices`], this opens the adapters.
    pub fn unusable(&self) -> Result<Vec<(String, String)>> {
        fabric::unusable()
    }
}

/// Loads libfabric and describes it.
///
/// # Errors
/// [`Error::Unavailable`], naming the package to install.
pub fn libfabric() -> Result<Libfabric> {
    config::start_logging();
    fabric::library().map(|library| Libfabric { version: library.version, providers: library.providers })
}

/// Checks that the kernel lets this process copy between processes. If not, same-host RMA on registered memory
/// still works, with one more copy.
pub fn cross_process_copy() -> Result<()> {
    shm::probe_process_copy()
}
