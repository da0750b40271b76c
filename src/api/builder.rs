//! An endpoint's settings.

use std::path::Path;
use std::time::Duration;

use super::security::Security;
use crate::device::Device;
use crate::encryption::{CertificateFiles, Encryption};
use crate::key::Key;
use crate::protocol::Settings;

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
    pub(super) device: Option<Device>,
    pub(super) max_send_size: Option<usize>,
    pub(super) any_user: bool,
    pub(super) also: Vec<String>,
    pub(super) same_host: Option<bool>,
    pub(super) advertise: Option<String>,
    pub(super) dial_only: bool,
    pub(super) flows: Option<usize>,
    pub(super) security: Security,
    pub(super) settings: Settings,
    pub(super) progress: Progress,
    pub(super) spin: Duration,
}

impl Default for Builder {
    fn default() -> Self {
        Self {
            device: None,
            max_send_size: None,
            any_user: false,
            also: Vec::new(),
            same_host: None,
            advertise: None,
            dial_only: false,
            flows: None,
            security: Security::default(),
            settings: Settings::default(),
            progress: Progress::default(),
            spin: Duration::from_micros(50),
        }
    }
}

impl Builder {
    /// Uses this device and no other. See [`devices`](crate::devices).
    pub fn device(mut self, device: &Device) -> Self {
        self.device = Some(device.clone());
        self
    }

    /// The largest message: [`DEFAULT_MAX_MESSAGE`](crate::DEFAULT_MAX_MESSAGE) unless set, and at most
    /// [`MAX_SEND_SIZE`](crate::MAX_SEND_SIZE). A connection has the smaller of its two ends' limits.
    pub fn max_send_size(mut self, bytes: usize) -> Self {
        self.max_send_size = Some(bytes);
        self
    }

    /// How long a live peer may take nothing before its connection closes. By default, and with `None` or zero, there is
    /// no limit. It also sets the [peer timeout](Self::peer_timeout), unless that is set itself.
    pub fn send_timeout(mut self, timeout: Option<Duration>) -> Self {
        self.settings.timeouts.set_send_timeout(timeout);
        self
    }

    /// How long a peer may be silent before its connection closes: 30 s by default, or the send timeout if that is
    /// set. `None` or zero is no limit.
    ///
    /// It runs while an operation waits for the peer. On `tcp` and `sock` the kernel also probes an idle connection, so
    /// that a program which only receives learns of a host that has vanished. That takes at least 2 s.
    pub fn peer_timeout(mut self, timeout: Option<Duration>) -> Self {
        self.settings.timeouts.set_peer_timeout(timeout);
        self
    }

    /// How long a peer may be silent before a [`KeepaliveTimedOut`](crate::Event::KeepaliveTimedOut) event.
    /// A connection that has an [`Inbox`](crate::Inbox) ends instead. Off by default.
    pub fn keepalive(mut self, keepalive: Option<Duration>) -> Self {
        self.settings.timeouts.set_keepalive(keepalive);
        self
    }

    /// The timeout of a `connect` that gives none: 30 s by default.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.connect_timeout = timeout;
        self
    }

    /// A hard limit on how long earlier sends have to reach the peer after a disconnect, a close, a drop or an exit.
    /// Without one, closing waits until the peer has taken nothing for 30 s, or has been silent for 2 s.
    pub fn linger(mut self, linger: Duration) -> Self {
        self.settings.linger = Some(linger);
        self
    }

    /// How many unfinished operations the endpoint holds: 32,768 by default. Busy connections share them
    /// equally, and one alone gets half.
    pub fn max_operations(mut self, count: usize) -> Self {
        self.settings.max_operations = count;
        self
    }

    /// How many bytes of queued messages the endpoint holds: 32 MiB by default. They are shared likewise, and a
    /// connection may always queue one message of any length.
    pub fn max_queued_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_queued_bytes = bytes;
        self
    }

    /// How much memory may hold messages that are arriving, or that the program has yet to take: by default 256 MiB
    /// or twice [`max_send_size`](Self::max_send_size), whichever is more. Each connection may always hold 256 KiB, and one
    /// message at a time may go past the limit if the program is waiting for it.
    pub fn max_receive_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_receive_bytes = Some(bytes);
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

    /// Listens at `uri` too, which may be of any transport. The listeners share the endpoint's events and regions,
    /// and a connect uses the transport that its URI names.
    ///
    /// `ipc:///PATH` is shared memory found through a socket file, whose permissions decide who may connect.
    ///
    /// ```
    /// let endpoint = fabricci::Endpoint::builder().also_listen("sm://").bind("sm://")?;
    /// assert_eq!(endpoint.uris().len(), 2);
    /// # Ok::<_, fabricci::Error>(())
    /// ```
    pub fn also_listen(mut self, uri: &str) -> Self {
        self.also.push(uri.into());
        self
    }

    /// Whether peers of this host and user are reached through shared memory, whichever of their network addresses is
    /// dialled. Both ends must ask for it. It is off unless the endpoint names neither a URI nor a device.
    pub fn same_host(mut self, on: bool) -> Self {
        self.same_host = Some(on);
        self
    }

    /// What [`uri`](crate::Endpoint::uri) gives and peers are told, behind NAT or a service name. Its host is not
    /// looked up, and port 0 stands for the port that is bound.
    pub fn advertise(mut self, uri: &str) -> Self {
        self.advertise = Some(uri.into());
        self
    }

    /// Opens no listener, so that the endpoint has only the connections that it starts.
    pub fn dial_only(mut self, on: bool) -> Self {
        self.dial_only = on;
        self
    }

    /// How many sockets one `tcp` connection may use for RMA and long messages: 4 by default, and from 1 to 16. A
    /// connection has the smaller of its two ends' limits.
    ///
    /// This is for networks that cap the rate of each socket, as clouds do. The end that dialled opens further sockets
    /// while a transfer keeps the first one full, and closes them when they are idle.
    pub fn flows(mut self, count: usize) -> Self {
        self.flows = Some(count);
        self
    }

    /// Tells peers that this program's RMA may name a region by only the first 16 bytes of its handle, followed by zeros.
    /// That is what gcc leaves of a handle that a CCI program copies into a `const` global, so libcci sets this. From every
    /// other endpoint, a region's owner requires all 32 bytes.
    pub fn half_handles(mut self, on: bool) -> Self {
        self.settings.sends_half_handles = on;
        self
    }

    /// Talks only to peers that hold the same secret, which should be some 32 random bytes. Both ends prove that they
    /// do before the connect payload is sent or a request is raised. Otherwise the connect fails with
    /// [`Error::Authentication`](crate::Error::Authentication).
    ///
    /// If the secret is UTF-8 text, a byte-order mark and white space at either end are not part of it.
    /// `secret` itself is not wiped. To wipe it, lend it and do so afterwards, or pass a `zeroize::Zeroizing`.
    ///
    /// The key never travels. With it, `tcp` is encrypted by TLS 1.3. **`verbs`, `sock` and `ofi` are not**, and their bytes
    /// are not guarded after the handshake. See [`encryption`](Self::encryption).
    pub fn key(mut self, secret: impl AsRef<[u8]>) -> Self {
        self.security.key = Some(Key::new(secret.as_ref()));
        self
    }

    /// Reads the [`key`](Self::key) from a file of up to 4 KiB. If that fails, so does opening the endpoint.
    pub fn key_file(mut self, path: impl AsRef<Path>) -> Self {
        self.security.key = Some(Key::from_file(path.as_ref()));
        self
    }

    /// Also admits peers that dial with this key. Our own connects use only the [first](Self::key).
    ///
    /// To change keys with no outage, give every endpoint the new key as its second, then swap the two, then drop the old.
    pub fn second_key(mut self, secret: impl AsRef<[u8]>) -> Self {
        self.security.second_key = Some(Key::new(secret.as_ref()));
        self
    }

    /// Reads the [`second_key`](Self::second_key) from a file, as [`key_file`](Self::key_file) does.
    pub fn second_key_file(mut self, path: impl AsRef<Path>) -> Self {
        self.security.second_key = Some(Key::from_file(path.as_ref()));
        self
    }

    /// Encrypts `tcp`, and talks there only to peers whose certificate is from one of the `authorities`. A server's
    /// must also have the host of the URI that is dialled. [`peer_identity`](crate::Connection::peer_identity) then says
    /// who the peer is.
    ///
    /// The three are PEM files, which are read when the endpoint opens. `chain` has our own certificate first, and then any
    /// intermediate ones. Peers on shared memory show no certificate. If there is a [key](Self::key) too, peers need both.
    pub fn certificates(
        mut self,
        chain: impl AsRef<Path>,
        private_key: impl AsRef<Path>,
        authorities: impl AsRef<Path>,
    ) -> Self {
        self.security.certificates = Some(CertificateFiles {
            chain: chain.as_ref().into(),
            private_key: private_key.as_ref().into(),
            authorities: authorities.as_ref().into(),
        });
        self
    }

    /// Whether a key encrypts, and whether a link that cannot is allowed: [`Encryption::WherePossible`] by default.
    pub fn encryption(mut self, encryption: Encryption) -> Self {
        self.security.encryption = Some(encryption);
        self
    }
}
