//! An endpoint's settings, and the choice of its links.

use std::time::Duration;

use super::Endpoint;
use crate::device::{Device, devices};
use crate::error::{Error, Result};
use crate::link::{Links, fabric};
use crate::protocol::{DEFAULT_MAX_MESSAGE, MAX_MESSAGE, Settings};
use crate::uri::{Address, Transport};

/// What moves an endpoint's work along.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Progress {
    /// The program's calls, and a background thread whenever it makes none for a few milliseconds.
    #[default]
    Background,
    /// Only the program's calls. While it makes none, queued sends wait, and peers get no acks or keepalive replies.
    Manual,
}

/// The settings of an endpoint that is not yet open.
///
/// ```
/// use std::time::Duration;
///
/// let endpoint = fabricci::Endpoint::builder().keepalive(Some(Duration::from_secs(1))).bind("sm://")?;
/// # Ok::<_, fabricci::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    device: Option<Device>,
    max_message: Option<usize>,
    any_user: bool,
    pub(super) settings: Settings,
    pub(super) progress: Progress,
    pub(super) spin: Duration,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            device: None,
            max_message: None,
            any_user: false,
            settings: Settings::default(),
            progress: Progress::default(),
            spin: Duration::from_micros(50),
        }
    }
}

impl Builder {
    /// Uses this device and no other. See [`devices`].
    pub fn device(mut self, device: &Device) -> Self {
        self.device = Some(device.clone());
        self
    }

    /// The largest message: [`DEFAULT_MAX_MESSAGE`] unless set, and at most [`MAX_MESSAGE`].
    pub fn max_send_size(mut self, bytes: usize) -> Self {
        self.max_message = Some(bytes);
        self
    }

    /// How long a peer may take nothing before its connection closes: 30 s by default. `None` or zero is no limit.
    pub fn send_timeout(mut self, timeout: Option<Duration>) -> Self {
        self.settings.limits.send_timeout = timeout;
        self
    }

    /// How long a peer may be silent before a [`KeepaliveTimedOut`](crate::Event::KeepaliveTimedOut) event.
    /// Off by default.
    pub fn keepalive(mut self, keepalive: Option<Duration>) -> Self {
        self.settings.limits.keepalive = keepalive;
        self
    }

    /// The timeout of a `connect` that gives none: 30 s by default.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.connect_timeout = timeout;
        self
    }

    /// How long earlier sends have to reach the peer after a disconnect, a drop or an exit: 2 s by default.
    pub fn linger(mut self, linger: Duration) -> Self {
        self.settings.linger = linger;
        self
    }

    /// How many unfinished operations the endpoint holds: 32,768 by default. One connection gets up to half.
    pub fn max_operations(mut self, count: usize) -> Self {
        self.settings.max_operations = count;
        self
    }

    /// How many bytes of queued messages the endpoint holds: 32 MiB by default. One connection gets up to half.
    pub fn max_queued_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_queued_bytes = bytes;
        self
    }

    /// How many connect requests may be unanswered: 16,384 by default. Further peers are turned away.
    pub fn max_requests(mut self, count: usize) -> Self {
        self.settings.max_requests = count;
        self
    }

    /// How long a waiting call spins before it sleeps: 50 µs by default.
    pub fn spin(mut self, spin: Duration) -> Self {
        self.spin = spin;
        self
    }

    /// Whether the endpoint has a background thread.
    pub fn progress(mut self, progress: Progress) -> Self {
        self.progress = progress;
        self
    }

    /// Lets `sm` connect with other users' processes. Both ends must allow it.
    pub fn any_user(mut self, allow: bool) -> Self {
        self.any_user = allow;
        self
    }

    /// Opens the endpoint on the chosen device. With none it takes the default device, and also reaches other
    /// such endpoints of this host and user through shared memory.
    pub fn open(mut self) -> Result<Endpoint> {
        let mut shortcut = false;
        let device = match self.device.take() {
            Some(device) => device,
            None => {
                let all = devices()?;
                shortcut = all.iter().any(|device| device.transport() == Transport::Sm);
                all.into_iter().find(Device::is_up).ok_or_else(|| Error::Unavailable {
                    what: "a default device".into(),
                    reason: "no device is configured and up".into(),
                })?
            }
        };
        self.device = Some(device.clone());
        let mut opened = self.clone().listen(&device.address, shortcut);
        for address in device.further_addresses() {
            match opened {
                Err(Error::AddressInUse { .. }) => opened = self.clone().listen(&address, shortcut),
                _ => break,
            }
        }
        opened
    }

    /// Opens the endpoint at `uri`, on that transport alone. Port 0, or `sm://` with no name, picks a free address.
    pub fn bind(self, uri: &str) -> Result<Endpoint> {
        let address = Address::resolve(uri)?;
        if let Some(device) = self.device.as_ref().filter(|device| device.transport() != address.transport()) {
            let reason = format!("the device {} is a {} device", device.name(), device.transport());
            return Err(Error::InvalidUri { uri: uri.into(), reason });
        }
        self.listen(&address, false)
    }

    /// Opens a client's endpoint: one on the transport of `peer`, at a free address of the interface that leads there.
    pub fn facing(self, peer: &str) -> Result<Endpoint> {
        self.bind(&Address::resolve(peer)?.facing()?.to_string())
    }

    fn listen(mut self, address: &Address, shortcut: bool) -> Result<Endpoint> {
        crate::config::start_logging();
        let _span = tracing::info_span!("open", %address).entered();
        let of_device = self.device.as_ref().map(|device| device.max_message);
        let max_message = self.max_message.or(of_device).unwrap_or(DEFAULT_MAX_MESSAGE);
        Error::check_size("max_send_size", max_message, MAX_MESSAGE)?;
        self.settings.max_message = max_message;
        self.settings.check()?;
        let network = fabric::Settings { max_message, mtu: self.device.as_ref().and_then(|device| device.mtu) };
        let (links, address) = Links::open(address, &network, shortcut, self.any_user)?;
        tracing::info!(uri = %address, "listening");
        Endpoint::start(links, address.to_string(), self)
    }
}
