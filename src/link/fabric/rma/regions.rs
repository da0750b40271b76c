//! The regions that a provider can reach by itself, and how each is taken back from it.

use std::collections::HashMap;
use std::sync::Arc;

use super::aliases::Aliases;
use super::memory::{RmaMemory, can_alias};
use super::transfers::Transfers;
use crate::error::{Error, Result};
use crate::gpu::Context;
use crate::link::fabric::packets::{Buffers, ChannelId, Channels};
use crate::link::fabric::quirks::{NativeMode, Provider};
use crate::link::fabric::raw::{Code, FiResult, Info};
use crate::link::{DirectRma, Grant, RmaSizes, Transfer, TransferStatus};
use crate::memory::{Access, Direction, Gpu, Memory};

/// A link's regions and transfers. Unless it has been [closed](Self::close), it must outlive the link's endpoints.
pub(crate) struct NativeRma {
    native: Option<NativeMode>,
    /// Why the adapter is given no GPU's memory, if it is not.
    gpu_direct: Result<(), &'static str>,
    /// Those that an adapter has, by [`Memory::key`].
    pinned: HashMap<u64, Arc<RmaMemory>>,
    pub(crate) aliases: Aliases,
    pub(crate) transfers: Transfers,
}

impl NativeRma {
    pub(crate) fn new(native: Option<NativeMode>, info: &Info) -> Self {
        let gpu_direct = info.gpu_direct(native);
        Self {
            native,
            gpu_direct,
            pinned: HashMap::new(),
            aliases: Aliases::default(),
            transfers: Transfers::default(),
        }
    }

    /// The RMA that should go natively.
    pub(crate) fn direct(&self, provider: Provider) -> Option<DirectRma> {
        // Below these lengths an operation of its own costs more than the copies that it saves.
        let (shortest, shortest_piece) = match self.native? {
            NativeMode::Adapter if provider == Provider::Verbs => (0, 2 << 10),
            // Unordered operations must wait for each other more often than frames do.
            NativeMode::Adapter => (8 << 10, 2 << 10),
            NativeMode::Aliased => (64 << 10, 32 << 10),
        };
        let allocated = RmaSizes { shortest, shortest_piece, ..RmaSizes::ALL };
        let registered = if self.is_aliased() { RmaSizes::NONE } else { allocated };
        Some(DirectRma { allocated, registered_reads: registered, registered_writes: registered })
    }

    pub(crate) fn has_adapter(&self) -> bool {
        self.native == Some(NativeMode::Adapter)
    }

    pub(crate) fn is_aliased(&self) -> bool {
        self.native == Some(NativeMode::Aliased)
    }

    /// See [`Link::needs_shared_pages`](crate::link::Link::needs_shared_pages). Where a fork would make pinned pages
    /// copy-on-write, the adapter could be left with the child's.
    pub(crate) fn needs_shared_pages(&self) -> bool {
        self.native
            .is_some_and(|native| native == NativeMode::Aliased || !crate::os::mapping::fork_copies_pinned_pages())
    }

    /// Registers a region with the adapter, if there is one. GPU or read-only memory that it will not take is left
    /// to frames.
    pub(crate) fn register(&mut self, memory: &Arc<Memory>, buffers: &Buffers) -> Result<()> {
        let (domain, gpu) = (&buffers.domain, memory.gpu());
        if let Some(gpu) = gpu {
            memory.set_gpu_direct(self.register_gpu(memory, gpu, buffers));
            return Ok(());
        }
        if !self.has_adapter() || memory.len() == 0 || memory.is_joined() {
            return Ok(());
        }
        // The program's own memory need be writable only if something writes it.
        let may_be_read_only = memory.is_program_memory() && !memory.access().allows(Direction::Write);
        let pin = |writable| RmaMemory::pin(memory, writable, buffers);
        let registered = pin(!memory.is_read_only()).or_else(|code| match code {
            Code(libc::EFAULT | libc::EACCES | libc::EPERM | libc::EINVAL) if may_be_read_only => pin(false),
            code => Err(code),
        });
        let action = || format!("register {} bytes with the adapter", memory.len());
        match registered {
            Ok(pinned) if is_copied_in_software(domain.provider, &pinned) => {}
            Ok(pinned) => _ = self.pinned.insert(memory.key(), Arc::new(pinned)),
            // While verbs has a cache, it asks for every right whatever we do.
            Err(Code(libc::EFAULT)) if may_be_read_only => {
                tracing::info!("the adapter refuses read-only memory, so it goes as frames")
            }
            Err(Code(libc::ENOMEM)) => {
                let reason = "too much is pinned: raise RLIMIT_MEMLOCK (ulimit -l)".into();
                return Err(Error::Exhausted { action: action(), reason });
            }
            Err(code) => return Err(code.during(action())),
        }
        Ok(())
    }

    /// Gives the adapter a GPU's memory, or says why its bytes must be staged.
    fn register_gpu(&mut self, memory: &Arc<Memory>, gpu: Gpu, buffers: &Buffers) -> Result<(), String> {
        self.gpu_direct?;
        if memory.len() == 0 || memory.is_joined() {
            return Err("the region is empty or joined".into());
        }
        // Providers ask the driver for the chunk around the address, which needs a current context, and map only that chunk.
        let (address, pin) = (memory.start().addr() as u64, || RmaMemory::pin(memory, true, buffers));
        let pinned = Context::retain(gpu)
            .and_then(|context| context.enter_if_in_one_chunk(address, memory.len(), pin))
            .map_err(|error| error.to_string())?
            .ok_or("it spans several chunks of virtual memory, of which libfabric would map only one")?
            .map_err(|code| match code {
                Code(libc::ENOSYS) => "libfabric could not start CUDA, or FI_HMEM leaves it out".into(),
                code => format!("the adapter refuses the memory: {code}"),
            })?;
        if is_copied_in_software(buffers.domain.provider, &pinned) {
            return Err("the adapter cannot reach this GPU".into());
        }
        self.pinned.insert(memory.key(), Arc::new(pinned));
        Ok(())
    }

    /// Keeps new transfers from a region. Its registration closes with the result, once no transfer uses that.
    pub(crate) fn deregister(&mut self, memory: &Memory) -> Option<Arc<RmaMemory>> {
        self.aliases.remove(memory);
        self.pinned.remove(&memory.key())
    }

    /// Closes the adapter's registrations, which on some providers would hold the endpoint open.
    pub(crate) fn close(&mut self, channels: &mut Channels) {
        self.transfers.wind_up(channels);
        self.pinned.clear();
    }

    /// Cuts the transfers of a channel that has ended off from our regions, if that can be done.
    pub(crate) fn cut_off(&mut self, id: ChannelId) {
        if self.transfers.abandon(id) {
            self.aliases.cut_off(id);
        }
    }

    /// Whether an adapter has transfers of a channel's, which only it can end.
    pub(crate) fn awaits_adapter(&self, id: ChannelId) -> bool {
        !self.is_aliased() && self.transfers.is_busy(id, None)
    }

    pub(crate) fn can_transfer(&self, memory: &Memory) -> bool {
        if self.is_aliased() { can_alias(memory) } else { self.pinned.contains_key(&memory.key()) }
    }

    /// The words are the region's address and key, and on an alias those of its [liveness word](super::aliases).
    pub(crate) fn grant(&mut self, channels: &Channels, index: usize, memory: &Memory) -> Option<Grant> {
        let words = match self.pinned.get(&memory.key()) {
            _ if memory.access() == Access::Local => return None,
            Some(pinned) => [pinned.registration.base, pinned.registration.key(), 0, 0],
            None if self.is_aliased() => {
                logged(self.aliases.grant(channels.table[index].id, memory, &channels.buffers))?
            }
            None => return None,
        };
        Some(Grant { words })
    }

    pub(crate) fn transfer(&mut self, channels: &mut Channels, index: usize, transfer: Transfer<'_>) -> TransferStatus {
        let local = match self.is_aliased() {
            true => logged(self.aliases.for_channel(channels.table[index].id, transfer.local, &channels.buffers)),
            false => self.pinned.get(&transfer.local.key()).cloned(),
        };
        match local.filter(|local| transfer.direction == Direction::Write || local.registration.takes_reads) {
            Some(local) => self.transfers.start(channels, index, local, &transfer),
            None => TransferStatus::Unsupported,
        }
    }
}

/// efa marks such memory by its key.
fn is_copied_in_software(provider: Provider, pinned: &RmaMemory) -> bool {
    provider == Provider::Efa && pinned.registration.key() > u32::MAX.into()
}

fn logged<T>(aliased: FiResult<T>) -> Option<T> {
    aliased.inspect_err(|code| tracing::debug!(%code, "a region has no alias, so its RMA goes as frames")).ok()
}
