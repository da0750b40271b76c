//! What we require of a provider.

use std::ffi::{CString, c_int};
use std::net::SocketAddr;

use libfabric_sys as sys;

use super::error::library;
use super::info::Hints;
use super::{Code, Info, version};
use crate::error::Result;
use crate::link::fabric::quirks::{NativeMode, Provider};

/// The kinds of libfabric endpoint that the links use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EndpointKind {
    /// Connected, with shared receive buffers.
    Connected,
    /// The same, with one-sided reads and writes.
    ConnectedRma,
    ReliableDatagram,
    Datagram,
    /// Any, with every capability that it has: only for describing devices.
    Any,
}

/// `FI_MR_BASIC` and `FI_MR_SCALABLE`, which go with no other mode.
const OBSOLETE_MR_MODES: c_int = 0b11;

/// A text that completes "it lacks ", and the function that puts the requirement in the hints.
type Requirement = (&'static str, fn(&mut Hints<'_>));

const DATAGRAMS: Requirement = ("datagram endpoints (FI_EP_DGRAM)", |hints| hints.endpoint.type_ = sys::FI_EP_DGRAM);
const CONNECTIONS: Requirement = ("connected endpoints (FI_EP_MSG)", |hints| hints.endpoint.type_ = sys::FI_EP_MSG);
const RELIABLE_DATAGRAMS: Requirement =
    ("reliable datagram endpoints (FI_EP_RDM)", |hints| hints.endpoint.type_ = sys::FI_EP_RDM);
const MESSAGES: Requirement = ("messages (FI_MSG)", |hints| hints.info.caps |= u64::from(sys::FI_MSG));
const RMA: Requirement = ("reads and writes (FI_RMA)", |hints| hints.info.caps |= u64::from(sys::FI_RMA));
const MODES: Requirement = ("a way to work with no mode bits but FI_CONTEXT and FI_CONTEXT2", |hints| {
    // We send no completion data, so the last costs nothing.
    hints.info.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2 | sys::FI_RX_CQ_DATA;
});
const REGISTRATION: Requirement =
    ("a way to register memory with no modes but FI_MR_LOCAL, VIRT_ADDR, ALLOCATED, PROV_KEY and ENDPOINT", |hints| {
        let modes = sys::FI_MR_LOCAL | sys::FI_MR_VIRT_ADDR | sys::FI_MR_ALLOCATED | sys::FI_MR_PROV_KEY;
        let bound = if hints.endpoint.type_ == sys::FI_EP_MSG { 0 } else { sys::FI_MR_ENDPOINT };
        hints.domain.mr_mode = (modes | bound) as c_int;
    });
const ANY_REGISTRATION: Requirement = ("a known way to register memory", |hints| {
    hints.domain.mr_mode |= sys::FI_MR_HMEM as c_int;
});
const GPU_MEMORY: Requirement = ("device memory (FI_HMEM)", |hints| {
    hints.info.caps |= sys::FI_HMEM;
    hints.domain.mr_mode |= sys::FI_MR_HMEM as c_int;
});
const THREADING: Requirement =
    ("use by one thread at a time (FI_THREAD_DOMAIN)", |hints| hints.domain.threading = sys::FI_THREAD_DOMAIN);
const PROGRESS: Requirement =
    ("manual progress (FI_PROGRESS_MANUAL)", |hints| hints.domain.data_progress = sys::FI_PROGRESS_MANUAL);
const GUARDED_QUEUES: Requirement =
    ("queues that cannot overrun (FI_RM_ENABLED)", |hints| hints.domain.resource_mgmt = sys::FI_RM_ENABLED);
const SHARED_RECEIVES: Requirement = ("shared receive queues (FI_SHARED_CONTEXT)", |hints| {
    hints.endpoint.rx_ctx_cnt = sys::FI_SHARED_CONTEXT as usize;
});
const ORDER: Requirement = ("sends that keep their order (FI_ORDER_SAS)", |hints| {
    (hints.tx.msg_order, hints.rx.msg_order) = (sys::FI_ORDER_SAS.into(), sys::FI_ORDER_SAS.into());
});
/// Anything stronger costs tcp an extra packet for each send, and the protocol has its own acks.
const EARLY_COMPLETION: Requirement = ("completions once a buffer is free (FI_INJECT_COMPLETE)", |hints| {
    hints.tx.op_flags = sys::FI_INJECT_COMPLETE.into();
});
/// Asked for local peers too, efa would hand them to `shm`, whose RMA checks nothing.
const ADAPTER_ONLY: Requirement = ("a way to send everything through the adapter (FI_REMOTE_COMM)", |hints| {
    hints.info.caps |= sys::FI_REMOTE_COMM;
});

fn requirements(provider: Provider, kind: EndpointKind) -> Vec<Requirement> {
    let connected = [CONNECTIONS, MESSAGES, SHARED_RECEIVES, ORDER, EARLY_COMPLETION];
    let mut all = match (kind, provider) {
        (EndpointKind::Connected, _) => connected.into(),
        (EndpointKind::ConnectedRma, _) => connected.into_iter().chain([RMA]).collect(),
        (EndpointKind::ReliableDatagram, Provider::Efa) => {
            vec![RELIABLE_DATAGRAMS, MESSAGES, GUARDED_QUEUES, ADAPTER_ONLY]
        }
        (EndpointKind::ReliableDatagram, Provider::Tcp | Provider::Rxm | Provider::Shm) => {
            vec![RELIABLE_DATAGRAMS, MESSAGES, GUARDED_QUEUES, EARLY_COMPLETION]
        }
        (EndpointKind::ReliableDatagram, _) => vec![RELIABLE_DATAGRAMS, MESSAGES, GUARDED_QUEUES],
        (EndpointKind::Datagram, _) => vec![DATAGRAMS, MESSAGES],
        (EndpointKind::Any, _) => Vec::new(),
    };
    all.extend([THREADING, PROGRESS, MODES, REGISTRATION]);
    all.extend((kind == EndpointKind::Any).then_some(ANY_REGISTRATION));
    all
}

/// Every way to open that kind of endpoint, the best first. `source` is a name to listen on. They have RMA and GPU memory
/// too, where the provider offers those and we could use them.
pub(crate) fn find(provider: &str, kind: EndpointKind, source: Option<SocketAddr>) -> Result<Vec<Info>> {
    let known = Provider::named(provider);
    let moves_memory = matches!(kind, EndpointKind::ReliableDatagram | EndpointKind::ConnectedRma);
    let optional: &[Requirement] = match known.native(version()?).filter(|_| moves_memory) {
        Some(NativeMode::Adapter) if super::has_cuda()? => &[RMA, GPU_MEMORY],
        Some(_) => &[RMA],
        None => &[],
    };
    for count in (0..=optional.len()).rev() {
        let found = ask(provider, &[&requirements(known, kind), &optional[..count]].concat(), source)?;
        if !found.is_empty() {
            return Ok(found);
        }
    }
    Ok(Vec::new())
}

/// Why a provider offers no endpoint of that kind, unless it does.
pub(crate) fn shortfall(provider: &str, kind: EndpointKind) -> Result<Option<String>> {
    let all = requirements(Provider::named(provider), kind);
    if !ask(provider, &all, None)?.is_empty() {
        return Ok(None);
    }
    for count in 0..=all.len() {
        if ask(provider, &all[..count], None)?.is_empty() {
            let lacked = all[..count].last().map(|(text, _)| format!("it lacks {text}"));
            return Ok(Some(lacked.unwrap_or_else(|| "it finds no device on this host".into())));
        }
    }
    Ok(None)
}

fn ask(provider: &str, requirements: &[Requirement], source: Option<SocketAddr>) -> Result<Vec<Info>> {
    let library = library()?;
    let failed = |code: Code| code.during("ask libfabric for its devices");
    let mut blank = Info::blank(library).map_err(failed)?;
    if let Some(source) = source {
        blank.set_source(source).map_err(failed)?;
    }
    let mut hints = blank.hints();
    if let Ok(name) = CString::new(provider) {
        // SAFETY: the name is a C string, and libfabric frees the copy with `free`.
        hints.fabric.prov_name = unsafe { libc::strdup(name.as_ptr()) };
    }
    // These two list what we can do for the provider, so until a requirement narrows them they hold everything.
    (hints.info.mode, hints.domain.mr_mode) = (!0, !OBSOLETE_MR_MODES);
    for (_, require) in requirements {
        require(&mut hints);
    }
    // Asked for 1.17, a later efa leaves RDMA off on some adapters, and aborts on others. No struct grew in 1.18.
    let is_efa = Provider::named(provider) == Provider::Efa;
    let api = sys::API_VERSION + u32::from(is_efa && version()? >= (1, 18));
    let _lock = Provider::named(provider).lock_globals();
    let mut found = sys::tidily(|| Info::ask(library, api, blank.raw(), 0)).map_err(failed)?;
    // libfabric also offers the provider with others layered on it, verbs with a second kind of connection, and efa
    // with a second protocol, whose messages hold one packet at most.
    found.retain(|info| {
        info.provider.eq_ignore_ascii_case(provider)
            && !info.domain_name.ends_with("-xrc")
            && info.fabric_name != "efa-direct"
    });
    Ok(found)
}
