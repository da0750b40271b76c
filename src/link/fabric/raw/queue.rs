//! The queues that report finished operations and changes to connections.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::Arc;

use libfabric_sys as sys;

use super::{Code, Domain, Info, Object, Outcome};

/// Names an operation in its completion, and lends the provider the space that some ask for.
#[repr(C)]
pub(crate) struct Context {
    space: UnsafeCell<sys::fi_context2>,
    label: u32,
}

// SAFETY: we never follow the pointers in the provider's space.
unsafe impl Send for Context {}

impl Context {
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
pub(crate) struct Completion(pub(crate) u32, pub(crate) Outcome<usize>);

/// The endpoints that share a queue, where there can be several queues.
const ENDPOINTS_PER_QUEUE: usize = 256;

type Queue = Arc<Object<sys::fid_cq>>;

/// A completion queue.
pub(crate) struct Completions {
    /// More queues, with no descriptors: see [`make_room`](Self::make_room).
    others: Vec<Queue>,
    /// Which of them is looked at next.
    turn: usize,
    object: Arc<Object<sys::fid_cq>>,
    fabric: Arc<Object<sys::fid_fabric>>,
    descriptor: Option<RawFd>,
    signal_raised: bool,
    batch: [sys::fi_cq_msg_entry; 16],
    /// What the batch's one entry failed with.
    error: Option<Code>,
    /// Taken from the provider, and still to be given out.
    saved: VecDeque<(sys::fi_cq_msg_entry, Option<Code>)>,
}

// SAFETY: the batch points only to contexts, which are `Send`.
unsafe impl Send for Completions {}

impl Completions {
    /// Opens a queue with a descriptor to sleep on, if `waitable` and the provider has one.
    pub(crate) fn open(domain: &Domain, size: usize, waitable: bool) -> Outcome<Self> {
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
    pub(crate) fn make_room(&mut self, domain: &Domain) -> Outcome {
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

    pub(crate) fn descriptor(&self) -> Option<RawFd> {
        self.descriptor
    }

    /// Makes progress, and returns the size of a new batch of completions.
    #[inline]
    pub(crate) fn read(&mut self) -> Outcome<usize> {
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

    #[inline]
    fn read_provider(&mut self) -> Outcome<usize> {
        if self.others.is_empty() { self.read_queue(self.object.raw()) } else { self.read_in_turn() }
    }

    fn read_in_turn(&mut self) -> Outcome<usize> {
        if let count @ 1.. = self.read_other()? {
            return Ok(count);
        }
        self.turn = 0;
        match self.read_queue(self.object.raw())? {
            0 => self.read_other(),
            count => Ok(count),
        }
    }

    fn read_other(&mut self) -> Outcome<usize> {
        let Some(found) = (self.turn..self.others.len()).find(|&at| self.try_wait(&self.others[at]).is_err()) else {
            return Ok(0);
        };
        self.turn = found + 1;
        self.read_queue(self.others[found].raw())
    }

    #[inline]
    fn read_queue(&mut self, queue: *mut sys::fid_cq) -> Outcome<usize> {
        self.error = None;
        // SAFETY: the queue is open, and has this format.
        match unsafe { sys::fi_cq_read(queue, self.batch.as_mut_ptr().cast(), self.batch.len()) } {
            count @ 0.. => Ok(count as usize),
            status if -status == libc::EAGAIN as isize || -status == libc::EINTR as isize => Ok(0),
            status => self.read_error(queue, Code(-status as c_int)),
        }
    }

    #[cold]
    fn read_error(&mut self, queue: *mut sys::fid_cq, code: Code) -> Outcome<usize> {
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
        // SAFETY: whoever posted the operation keeps its context alive for as long as the queue is read.
        let context = unsafe { entry.op_context.cast::<Context>().as_ref() }?;
        Some(Completion(context.label, self.error.map_or(Ok(entry.len), Err)))
    }

    /// Whether the queue is empty, and its descriptor will tell when it is not.
    pub(crate) fn arm(&self) -> Outcome {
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

    fn try_wait(&self, queue: &Queue) -> Outcome {
        // SAFETY: both are open.
        Code::check(unsafe { sys::fi_trywait(self.fabric.raw(), &mut queue.fid(), 1) } as isize)
    }
}

fn open_queue(domain: &Domain, size: usize, wait_obj: sys::fi_wait_obj) -> Outcome<Object<sys::fid_cq>> {
    let mut attr = sys::fi_cq_attr { size, format: sys::FI_CQ_FORMAT_MSG, wait_obj, ..Default::default() };
    // SAFETY: the domain is open.
    Object::open(domain.object.clone(), |out| unsafe { sys::fi_cq_open(domain.object.raw(), &mut attr, out) })
}

/// News of a connection. An endpoint is named by its [`id`](super::Endpoint::id).
pub(crate) enum Event {
    /// It must be accepted or rejected.
    Request(Info, Vec<u8>),
    Connected(usize, Vec<u8>),
    Ended(usize, Option<Code>),
}

/// An event queue.
pub(crate) struct Events {
    pub(super) object: Arc<Object<sys::fid_eq>>,
    fabric: Arc<Object<sys::fid_fabric>>,
    descriptor: RawFd,
}

impl Events {
    pub(crate) fn open(domain: &Domain) -> Outcome<Self> {
        let fabric = domain.fabric.clone();
        let mut attr = sys::fi_eq_attr { wait_obj: sys::FI_WAIT_FD, ..Default::default() };
        // SAFETY: the fabric is open.
        let object = Object::open(fabric.clone(), |out| unsafe { sys::fi_eq_open(fabric.raw(), &mut attr, out) })?;
        Ok(Self { descriptor: descriptor(&object)?, object: Arc::new(object), fabric })
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.descriptor
    }

    /// Makes progress, and takes an event. Afterwards `errno` holds the provider's last failed system call, if any.
    pub(crate) fn read(&self) -> Outcome<Option<Event>> {
        #[repr(C)]
        struct Entry {
            head: MaybeUninit<sys::fi_eq_cm_entry>,
            data: [u8; 256],
        }
        let (mut kind, mut entry) = (0, Entry { head: MaybeUninit::zeroed(), data: [0; 256] });
        clear_errno();
        // SAFETY: the queue is open, and the entry is as long as we say.
        let len = unsafe { sys::fi_eq_read(self.object.raw(), &mut kind, (&raw mut entry).cast(), size_of::<Entry>()) };
        match Code::check(len) {
            Err(Code(libc::EAGAIN | libc::EINTR)) => return Ok(None),
            Err(Code(code)) if code == sys::FI_EAVAIL as c_int => return self.read_error(),
            outcome => outcome?,
        }
        // SAFETY: it holds only pointers, and began as zeros.
        let head = unsafe { entry.head.assume_init() };
        let data = entry.data[..(len as usize).saturating_sub(size_of_val(&head))].to_vec();
        Ok(match kind {
            // SAFETY: a request's `fi_info` is the reader's to free.
            sys::FI_CONNREQ => unsafe { Info::adopt(head.info) }.map(|info| Event::Request(info, data)),
            sys::FI_CONNECTED => Some(Event::Connected(head.fid as usize, data)),
            sys::FI_SHUTDOWN => Some(Event::Ended(head.fid as usize, None)),
            _ => None,
        })
    }

    fn read_error(&self) -> Outcome<Option<Event>> {
        let mut entry = sys::fi_eq_err_entry::default();
        // SAFETY: the queue is open.
        match Code::check(unsafe { sys::fi_eq_readerr(self.object.raw(), &mut entry) }) {
            Err(Code::AGAIN) => Ok(None),
            outcome => outcome.map(|()| Some(Event::Ended(entry.fid as usize, Some(Code(entry.err.saturating_abs()))))),
        }
    }

    /// Like [`Completions::arm`].
    pub(crate) fn arm(&self) -> Outcome {
        clear_errno();
        // SAFETY: both are open.
        Code::check(unsafe { sys::fi_trywait(self.fabric.raw(), &mut self.object.fid(), 1) } as isize)
    }
}

/// Before 2.2, tcp judges a short read of a handshake by `errno`. A stale `EAGAIN` would keep a dead socket for ever.
fn clear_errno() {
    // SAFETY: the location is this thread's.
    unsafe { *libc::__errno_location() = 0 }
}

fn descriptor<T>(queue: &Object<T>) -> Outcome<RawFd> {
    let mut descriptor: RawFd = -1;
    // SAFETY: the queue was opened with `FI_WAIT_FD`, so the command writes an int.
    let status = unsafe { sys::fi_control(queue.fid(), sys::FI_GETWAIT as c_int, (&raw mut descriptor).cast()) };
    Code::check(status as isize)?;
    // SAFETY: this only sets a flag, and fails harmlessly on a bad descriptor.
    Code::check(unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) } as isize)?;
    Ok(descriptor)
}
