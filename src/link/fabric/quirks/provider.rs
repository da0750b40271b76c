//! What each provider does that its attributes do not tell.

use std::env;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

/// How RMA can go natively and still stop when a region is taken back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NativeMode {
    /// The adapter checks the key of every packet, so closing a registration is enough.
    Adapter,
    /// Software goes on using a closed registration, so it is given only aliases. Those depend on the
    /// peer's word that it has finished, so they are only for a provider that trusts its peers anyway.
    Aliased,
}

/// How a provider without connections shows that a peer is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeathSign {
    /// It refuses packets for the peer.
    Refusal,
    /// A send ends in an error, which names the peer only if the send had a context.
    FailedSend,
    /// It does not.
    Silence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Provider {
    Tcp,
    Rxm,
    Verbs,
    Shm,
    Efa,
    Cxi,
    Psm3,
    Opx,
    Other,
}

impl Provider {
    pub(crate) fn named(name: &str) -> Self {
        match name.to_ascii_lowercase().as_str() {
            "tcp" => Self::Tcp,
            "tcp;ofi_rxm" => Self::Rxm,
            "verbs" => Self::Verbs,
            "shm" => Self::Shm,
            "efa" => Self::Efa,
            "cxi" => Self::Cxi,
            "psm3" => Self::Psm3,
            "opx" => Self::Opx,
            _ => Self::Other,
        }
    }

    /// How its RMA can go natively in this version of libfabric. A device can allow less.
    pub(crate) fn native(self, version: (u16, u16)) -> Option<NativeMode> {
        match self {
            Self::Verbs | Self::Cxi => Some(NativeMode::Adapter),
            // Before that, it writes only in software.
            Self::Efa if version >= (1, 18) => Some(NativeMode::Adapter),
            Self::Psm3 if psm3_can_use_aliases() => Some(NativeMode::Aliased),
            _ => None,
        }
    }

    /// Whether a sleeper can rely on its wait descriptor. psm3 raises it only while someone polls, efa never lowers it,
    /// and opx has none.
    pub(crate) fn has_reliable_descriptor(self) -> bool {
        !matches!(self, Self::Psm3 | Self::Efa | Self::Opx)
    }

    /// psm3 has one list of devices, one fabric and one count of endpoints for the whole process, and no lock for any of
    /// them. So a call that may change them holds this.
    pub(crate) fn lock_globals(self) -> Option<MutexGuard<'static, ()>> {
        static PSM3: Mutex<()> = Mutex::new(());
        (self == Self::Psm3).then(|| PSM3.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Whether its own number and text for a failure say that the peer's adapter knows no such key.
    pub(crate) fn means_stale_key(self, number: i32, text: &str) -> bool {
        const EFA_REMOTE_BAD_ADDRESS: i32 = 7;
        match self {
            Self::Efa => number == EFA_REMOTE_BAD_ADDRESS,
            Self::Cxi => text.contains("ENTRY_NOT_FOUND"),
            _ => false,
        }
    }

    pub(crate) fn death_sign(self) -> DeathSign {
        match self {
            Self::Tcp | Self::Rxm | Self::Verbs | Self::Shm => DeathSign::Refusal,
            Self::Efa | Self::Cxi | Self::Other => DeathSign::FailedSend,
            Self::Psm3 | Self::Opx => DeathSign::Silence,
        }
    }
}

/// Whether this is an rxm that crashes when a connection ends between the segments of a message.
pub(crate) fn crashes_between_segments(provider: &str, version: (u16, u16)) -> bool {
    provider.to_ascii_lowercase().contains("ofi_rxm") && ((2, 0)..=(2, 6)).contains(&version)
}

/// Whether libfabric's registration cache is off. libfabric reads the setting once, so the first call must come as it loads.
pub(crate) fn is_cache_off() -> bool {
    static IS_OFF: LazyLock<bool> = LazyLock::new(|| env::var_os("FI_MR_CACHE_MAX_COUNT").is_some_and(|it| it == "0"));
    *IS_OFF
}

/// Without tagged RMA, psm3 copies 1 KiB at a time, which is slower than frames and spins for ever on a frozen peer. In
/// its RDMA modes the adapter holds the pages themselves, and not their addresses.
fn psm3_can_use_aliases() -> bool {
    let is_tagged = env::var("FI_PSM3_TAGGED_RMA")
        .is_ok_and(|value| ["1", "y", "yes", "true", "on"].contains(&value.to_ascii_lowercase().as_str()));
    is_tagged && env::var_os("PSM3_RDMA").is_none_or(|mode| mode == "0")
}
