//! The queue that reports finished operations.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::os::fd::RawFd;
use std::sync::Arc;

use libfabric_sys as sys;

use super::{Code, Domain, FiResult, Object};

/// Names an operation in its completion, and lends the provider the space that some ask for.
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

    #[inline(always)]
    pub(super) fn raw(&self) -> *mut c_void {
        std::ptr::from_ref(self).cast_mut().cast()
    }
}

/// A finished operation: its context's label, and the length received or the error.
#[derive(Clone, Copy)]
pub(crate) struct Completion(pub(crate) u32, pub(crate) FiResult<usize>);

/// The endpoints that share a queue, where there can be several queues.
const ENDPOINTS_PER_QUEUE: usize = 256;

const BATCH: usize = 16;

type Queue = Arc<Object<sys::fid_cq>>;

/// A completion queue.
pub(crate) struct CompletionQueue {
    /// More queues, with no descriptors: see [`make_room`](Self::make_room).
    others: Vec<Queue>,
    /// Which of them is looked at next.
    turn: usize,
    object: Arc<Object<sys::fid_cq>>,
    fabric: Arc<Object<sys::fid_fabric>>,
    descriptor: Option<RawFd>,
    signal_raised: bool,
    batch: [sys::fi_cq_msg_entry; BATCH],
    /// How many entries to ask for after a read that found none, and in the next read.
    wanted_after_lull: usize,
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
        let waiting = waitable.then(|| open(sys::FI_WAIT_FD).and_then(|object| Ok((descriptor(&object)?, object))));
        let (descriptor, object) = match waiting {
            Some(Ok((descriptor, object))) => (Some(descriptor), object),
            Some(Err(code)) if code.is_shortage() => return Err(code),
            _ => (None, open(sys::FI_WAIT_NONE)?),
        };
        let fabric = domain.fabric.clone();
        Ok(Self {
            object: Arc::new(object),
            fabric,
            descriptor,
            signal_raised: false,
            batch: Default::default(),
            wanted_after_lull: BATCH,
            wanted: BATCH,
            error: None,
            saved: VecDeque::new(),
            others: Vec::new(),
            turn: 0,
        })
    }

    /// Opens another queue if the next endpoint needs one. Binding an endpoint walks all those of its queue, so
    /// with a single queue, connections take quadratic time.
    ///
    /// This is only for tcp in libfabric 2. There every queue's read and descriptor serve the whole domain, and
    /// `fi_trywait` tells whether a queue is empty without a system call.
    pub(crate) fn make_room(&mut self, domain: &Domain) -> FiResult {
        if Arc::strong_count(self.for_endpoint()) > ENDPOINTS_PER_QUEUE {
            self.others.push(Arc::new(open_queue(domain, 2 * ENDPOINTS_PER_QUEUE, sys::FI_WAIT_NONE)?));
        }
        Ok(())
    }

    /// The queue with the fewest endpoints.
    pub(super) fn for_endpoint(&self) -> &Queue {
        self.others.iter().chain([&self.object]).min_by_key(|queue| Arc::strong_count(queue)).unwrap_or(&self.object)
    }

    /// Says that the provider's signal is out of the descriptor, and is to stay raised.
    pub(crate) fn leave_signal_raised(&mut self) {
        self.signal_raised = true;
    }

    /// Has the first completion after a lull come alone, from a provider that would poll again to fill the batch.
    pub(crate) fn hurry_first(&mut self) {
        self.wanted_after_lull = 1;
    }

    pub(crate) fn descriptor(&self) -> Option<RawFd> {
        self.descriptor
    }

    /// Makes progress, and returns the size of a new batch of completions.
    #[inline]
    pub(crate) fn read(&mut self) -> FiResult<usize> {
        let Some(saved) = self.saved.pop_front() else { return self.read_provider() };
        (self.batch[0], self.error) = saved;
        Ok(1)
    }

    /// Takes every completion that the provider has, for later reads.
    pub(crate) fn save(&mut self) {
        while let Ok(count @ 1..) = self.read_provider() {
            self.saved.extend(self.batch[..count].iter().map(|&entry| (entry, self.error)));
        }
    }

    /// The labels of the operations whose completions have been [saved](Self::save).
    pub(crate) fn saved_labels(&self) -> impl Iterator<Item = u32> {
        self.saved.iter().filter_map(|(entry, _)| label(entry))
    }

    #[inline]
    fn read_provider(&mut self) -> FiResult<usize> {
        if self.others.is_empty() { self.read_queue(self.object.raw()) } else { self.read_in_turn() }
    }

    fn read_in_turn(&mut self) -> FiResult<usize> {
        if let count @ 1.. = self.read_other()? {
            return Ok(count);
        }
        self.turn = 0;
        match self.read_queue(self.object.raw())? {
            0 => self.read_other(),
            count => Ok(count),
        }
    }

    fn read_other(&mut self) -> FiResult<usize> {
        let Some(found) = (self.turn..self.others.len()).find(|&at| self.try_wait(&self.others[at]).is_err()) else {
            return Ok(0);
        };
        self.turn = found + 1;
        self.read_queue(self.others[found].raw())
    }

    #[inline]
    fn read_queue(&mut self, queue: *mut sys::fid_cq) -> FiResult<usize> {
        self.error = None;
        // SAFETY: the queue is open and has this format, and no more are wanted than the batch holds.
        let status = unsafe { sys::fi_cq_read(queue, self.batch.as_mut_ptr().cast(), self.wanted) };
        self.wanted = if status > 0 { BATCH } else { self.wanted_after_lull };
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
        self.error = Some(Code(entry[0].err.saturating_abs()));
        Ok(1)
    }

    /// One of the batch, unless it is the failure of an operation that had no context.
    #[inline]
    pub(crate) fn get(&self, index: usize) -> Option<Completion> {
        let entry = &self.batch[index];
        Some(Completion(label(entry)?, self.error.map_or(Ok(entry.len), Err)))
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
        self.others.iter().chain([&self.object]).try_for_each(|queue| self.try_wait(queue))
    }

    fn try_wait(&self, queue: &Queue) -> FiResult {
        // SAFETY: both are open.
        Code::check(unsafe { sys::fi_trywait(self.fabric.raw(), &mut queue.fid(), 1) } as isize)
    }
}

#[inline(always)]
fn label(entry: &sys::fi_cq_msg_entry) -> Option<u32> {
    // SAFETY: whoever posted the operation keeps its context alive for as long as the queue is read.
    unsafe { entry.op_context.cast::<OpContext>().as_ref() }.map(|context| context.label)
}

fn open_queue(domain: &Domain, size: usize, wait_obj: sys::fi_wait_obj) -> FiResult<Object<sys::fid_cq>> {
    let mut attr = sys::fi_cq_attr { size, format: sys::FI_CQ_FORMAT_MSG, wait_obj, ..Default::default() };
    // SAFETY: the domain is open.
    Object::open(domain.object.clone(), |out| unsafe { sys::fi_cq_open(domain.object.raw(), &mut attr, out) })
}

pub(super) fn descriptor<T>(queue: &Object<T>) -> FiResult<RawFd> {
    let mut descriptor: RawFd = -1;
    // SAFETY: the queue was opened with `FI_WAIT_FD`, so the command writes an int.
    let status = unsafe { sys::fi_control(queue.fid(), sys::FI_GETWAIT as c_int, (&raw mut descriptor).cast()) };
    Code::check(status as isize)?;
    // SAFETY: this only sets a flag, and fails harmlessly on a bad descriptor.
    Code::check(unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) } as isize)?;
    Ok(descriptor)
}
