//! Owning wrappers for libfabric's objects.
//!
//! Each object keeps alive those that it was opened from or bound to. So they close in the order that libfabric
//! demands, however far an open got.
#![allow(unsafe_code)]

mod domain;
mod endpoint;
mod error;
mod events;
mod hints;
mod info;
mod object;
mod queue;

pub(super) use domain::{AddressVector, Domain, FiAddr, FiMr, NO_PEER, Rights};
pub(super) use endpoint::{FiEndpoint, Local, PassiveEndpoint, Remote};
pub(super) use error::{Code, FiResult};
pub(super) use events::{CmEvent, ProviderEvents};
pub(super) use hints::{EndpointKind, find, shortfall};
pub(super) use info::{Info, has_cuda, providers, socket_from_name, socket_to_name, trimmed_name, version};
pub(super) use queue::{CompletionQueue, OpContext};
