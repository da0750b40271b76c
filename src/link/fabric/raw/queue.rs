//! The queue that reports finished operations.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::ffi::{CStr, c_int, c_void};
use std::os::fd::RawFd;
use std::sync::Arc;

use libfabric_sys as sys;

use super::object::Object;
use super::{Code, Domain, FiResult};
use crate::link::fabric::quirks::Provider;

/// Names an operation in its completion, and holds the scratch space that some providers ask for.
#[repr(C)]
pub(crate) struct OpContext {
    space: UnsafeCell<sys::fi_context2>,
    label: u32,
}

// SAFETY: we never follow the pointers in the provider's space.
unsafe impl Send for OpContext {}

impl OpContext {
    pub(crate) fn new(label: u32) -> Box<Self> {
        Box::new(Self { space: UnsafeCell::default(), label })
    }

    pub(super) fn raw(&self) -> *mut c_void {
        std::ptr::from_ref(self).cast_mut().cast()
    }
}

/// The endpoints that share a queue, where there can be several. More make connecting slower, and fewer polling.
const ENDPOINTS_PER_QUEUE: usize = 256;
/// The completions that one read takes. More make a poll longer, and fewer cost more calls of the provider.
const BATCH: usize = 16;

type Cq = Arc<Object<sys::fid_cq>>;

/// A completion queue.
pub(crate) struct CompletionQueue {
    /// More queues, with no descriptors: see [`add_queue_if_crowded`](Self::add_queue_if_crowded).
    others: Vec<Cq>,
    /// Which of them is looked at next.
    next_other: usize,
    object: Cq,
    fabric: Arc<Object<sys::fid_fabric>>,
    provider: Provider,
    /// What to sleep on, if the provider has anything.
    pub(crate) descriptor: Option<RawFd>,
    /// The provider's signal has been taken out of the descriptor's epoll set, and is to stay raised.
    pub(crate) signal_raised: bool,
    batch: [sys::fi_cq_msg_entry; BATCH],
    /// How many entries to ask for after a read that found none. psm3 would poll again to fill a batch, so there the first
    /// completion comes alone.
    wanted_when_idle: usize,
    wanted: usize,
    /// What the batch's one entry failed with.
    error: Option<Code>,
    /// Taken from the provider, and still to be given out.
    saved: VecDeque<(sys::fi_cq_msg_entry, Option<Code>)>,
}

// SAFETY: the batch points only to contexts, which are `Send`.
unsafe impl Send for CompletionQueue {}

impl CompletionQueue {
    /// Opens a queue with a descriptor to sleep on, if `waitable` and the provider has one.
    pub(crate) fn open(domain: &Domain, size: usize, waitable: bool) -> FiResult<Self> {
        let open = |wait_obj| open_queue(domain, size, wait_obj);
        let waiting =
            waitable.then(|| open(sys::FI_WAIT_FD).and_then(|object| Ok((object.wait_descriptor()?, object))));
        let (descriptor, object) = match waiting {
            Some(Ok((descriptor, object))) => (Some(descriptor), object),
            Some(Err(code)) if code.is_shortage() => return Err(code),
            _ => (None, open(sys::FI_WAIT_NONE)?),
        };
        Ok(Self {
            object: Arc::new(object),
            fabric: domain.fabric.clone(),
            provider: domain.provider,
            descriptor,
            signal_raised: false,
            batch: Default::default(),
            wanted_when_idle: if domain.provider == Provider::Psm3 { 1 } else { BATCH },
            wanted: BATCH,
            error: None,
            saved: VecDeque::new(),
            others: Vec::new(),
            next_other: 0,
        })
    }

    /// Opens another queue if the next endpoint needs one. Binding an endpoint walks all those of its queue, so
    /// with a single queue, connections take quadratic time.
    ///
    /// This is only for tcp in libfabric 2. There every queue's read and descriptor serve the whole domain, and
    /// `fi_trywait` tells whether a queue is empty without a system call.
    pub(crate) fn add_queue_if_crowded(&mut self, domain: &Domain) -> FiResult {
        if Arc::strong_count(self.for_endpoint()) > ENDPOINTS_PER_QUEUE {
            self.others.push(Arc::new(open_queue(domain, 2 * ENDPOINTS_PER_QUEUE, sys::FI_WAIT_NONE)?));
        }
        Ok(())
    }

    /// The queue with the fewest endpoints.
    pub(super) fn for_endpoint(&self) -> &Cq {
        self.others.iter().chain([&self.object]).min_by_key(|queue| Arc::strong_count(queue)).unwrap_or(&self.object)
    }

    /// Makes progress, and returns the size of a new batch of completions.
    #[inline]
    pub(crate) fn read(&mut self) -> FiResult<usize> {
        let Some(saved) = self.saved.pop_front() else { return self.read_provider() };
        (self.batch[0], self.error) = saved;
        Ok(1)
    }

    /// Takes every completion that the provider has, for later reads. Returns whether the queue still works.
    pub(crate) fn save(&mut self) -> bool {
        loop {
            match self.read_provider() {
                Ok(count @ 1..) => self.saved.extend(self.batch[..count].iter().map(|&entry| (entry, self.error))),
                end => return end.is_ok(),
            }
        }
    }

    /// The labels of the operations whose completions have been [saved](Self::save).
    pub(crate) fn saved_labels(&self) -> impl Iterator<Item = u32> {
        self.saved.iter().filter_map(|(entry, _)| label(entry))
    }

    #[inline]
    fn read_provider(&mut self) -> FiResult<usize> {
        if self.others.is_empty() { self.read_queue(self.object.raw()) } else { self.read_all_queues() }
    }

    fn read_all_queues(&mut self) -> FiResult<usize> {
        if let count @ 1.. = self.read_other()? {
            return Ok(count);
        }
        self.next_other = 0;
        match self.read_queue(self.object.raw())? {
            0 => self.read_other(),
            count => Ok(count),
        }
    }

    fn read_other(&mut self) -> FiResult<usize> {
        let Some(found) =
            (self.next_other..self.others.len()).find(|&at| self.others[at].try_wait(&self.fabric).is_err())
        else {
            return Ok(0);
        };
        self.next_other = found + 1;
        self.read_queue(self.others[found].raw())
    }

    #[inline]
    fn read_queue(&mut self, queue: *mut sys::fid_cq) -> FiResult<usize> {
        self.error = None;
        // SAFETY: the queue is open and has this format, and no more are wanted than the batch holds.
        let status = unsafe { sys::fi_cq_read(queue, self.batch.as_mut_ptr().cast(), self.wanted) };
        self.wanted = if status > 0 { BATCH } else { self.wanted_when_idle };
        match status {
            count @ 0.. => Ok(count as usize),
            status if -status == libc::EAGAIN as isize || -status == libc::EINTR as isize => Ok(0),
            status => self.read_error(queue, Code(-status as c_int)),
        }
    }

    #[cold]
    fn read_error(&mut self, queue: *mut sys::fid_cq, code: Code) -> FiResult<usize> {
        if code != Code(sys::FI_EAVAIL as c_int) {
            return Err(code);
        }
        // Later versions' entries are longer, and not every provider heeds the version that we asked for.
        let mut entry = [sys::fi_cq_err_entry::default(); 2];
        // SAFETY: the queue is open.
        match Code::check(unsafe { sys::fi_cq_readerr(queue, entry.as_mut_ptr()) }) {
            Err(Code::AGAIN) => return Ok(0),
            outcome => outcome?,
        }
        self.batch[0].op_context = entry[0].op_context;
        let mut code = Code(entry[0].err.saturating_abs());
        // An adapter has far more reasons than libfabric has numbers.
        if matches!(self.provider, Provider::Efa | Provider::Cxi | Provider::Verbs) && !code.is_lost_peer() {
            let mut room = [0; 256];
            // SAFETY: this is the queue's latest error, and its text is copied at once.
            let text =
                unsafe { sys::fi_cq_strerror(queue, &entry[0], &mut room).as_ref().map(|it| CStr::from_ptr(it)) };
            let (reason, number) = (text.unwrap_or_default().to_string_lossy().into_owned(), entry[0].prov_errno);
            match self.provider.means_stale_key(number, &reason) {
                true => code = Code::STALE_KEY,
                false => tracing::warn!(%code, reason, number, "the adapter failed an operation"),
            }
        }
        self.error = Some(code);
        Ok(1)
    }

    /// One of the batch: its context's label, and the length received or the error. An operation with no context gives none.
    #[inline]
    pub(crate) fn get(&self, index: usize) -> Option<(u32, FiResult<usize>)> {
        let entry = &self.batch[index];
        Some((label(entry)?, self.error.map_or(Ok(entry.len), Err)))
    }

    /// Whether the queue is empty, and its descriptor will tell when it is not.
    pub(crate) fn arm(&self) -> FiResult {
        if !self.saved.is_empty() {
            return Err(Code::AGAIN);
        }
        if self.signal_raised {
            // SAFETY: the queue is open, and a read of no entries writes none. It is what that provider's `fi_trywait`
            // does, apart from lowering the signal.
            let status = unsafe { sys::fi_cq_read(self.object.raw(), std::ptr::null_mut(), 0) };
            return if Code::check(status) == Err(Code::AGAIN) { Ok(()) } else { Err(Code::AGAIN) };
        }
        self.others.iter().chain([&self.object]).try_for_each(|queue| queue.try_wait(&self.fabric))
    }
}

fn label(entry: &sys::fi_cq_msg_entry) -> Option<u32> {
    // SAFETY: whoever posted the operation keeps its context alive for as long as the queue is read.
    unsafe { entry.op_context.cast::<OpContext>().as_ref() }.map(|context| context.label)
}

fn open_queue(domain: &Domain, size: usize, wait_obj: sys::fi_wait_obj) -> FiResult<Object<sys::fid_cq>> {
    let mut attr = sys::fi_cq_attr { size, format: sys::FI_CQ_FORMAT_MSG, wait_obj, ..Default::default() };
    // SAFETY: the domain is open.
    Object::open(domain.object.clone(), |out| unsafe { sys::fi_cq_open(domain.object.raw(), &mut attr, out) })
}
