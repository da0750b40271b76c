//! The calls that libfabric's headers define inline.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use crate::generated::*;

macro_rules! calls {
    ($($name:ident($object:ident: $class:ty $(, $argument:ident: $type:ty)*) -> $result:ty
        = $table:ident.$entry:ident($($extra:expr),*);)*) => {$(
        #[doc = concat!("libfabric's `", stringify!($name), "`. Arguments that fabricci never sets are left out.")]
        ///
        /// # Safety
        /// The object must be open, and the arguments as the call's manual page requires.
        #[inline(always)]
        pub unsafe fn $name($object: *mut $class $(, $argument: $type)*) -> $result {
            // SAFETY: an open object has its table, and the caller vouches for the rest.
            unsafe {
                match (*(*$object).$table).$entry {
                    Some(entry) => entry($object.cast() $(, $argument)* $(, $extra)*),
                    None => -libc::ENOSYS as $result,
                }
            }
        }
    )*};
}

/// libfabric's `fi_cq_strerror`: the provider's own words for a failed operation, or null.
///
/// # Safety
/// The queue must be open, and `entry` its latest error. The text lasts until the next call on the queue, and may be in
/// `room`.
pub unsafe fn fi_cq_strerror(cq: *mut fid_cq, entry: &fi_cq_err_entry, room: &mut [c_char; 256]) -> *const c_char {
    // SAFETY: the caller's promise. The last byte is kept for a provider that does not end its text.
    unsafe {
        room[255] = 0;
        let describe = (*(*cq).ops).strerror;
        describe.map_or(std::ptr::null(), |it| it(cq, entry.prov_errno, entry.err_data, room.as_mut_ptr(), 255))
    }
}

calls! {
    fi_close(object: fid) -> c_int = ops.close();
    fi_bind(object: fid, other: *mut fid, flags: u64) -> c_int = ops.bind();
    fi_control(object: fid, command: c_int, argument: *mut c_void) -> c_int = ops.control();

    fi_domain(fabric: fid_fabric, info: *mut fi_info, out: *mut *mut fid_domain) -> c_int = ops.domain(null_mut());
    fi_passive_ep(fabric: fid_fabric, info: *mut fi_info, out: *mut *mut fid_pep) -> c_int = ops.passive_ep(null_mut());
    fi_eq_open(fabric: fid_fabric, attr: *mut fi_eq_attr, out: *mut *mut fid_eq) -> c_int = ops.eq_open(null_mut());
    fi_trywait(fabric: fid_fabric, queues: *mut *mut fid, count: c_int) -> c_int = ops.trywait();

    fi_av_open(domain: fid_domain, attr: *mut fi_av_attr, out: *mut *mut fid_av) -> c_int = ops.av_open(null_mut());
    fi_cq_open(domain: fid_domain, attr: *mut fi_cq_attr, out: *mut *mut fid_cq) -> c_int = ops.cq_open(null_mut());
    fi_endpoint(domain: fid_domain, info: *mut fi_info, out: *mut *mut fid_ep) -> c_int = ops.endpoint(null_mut());
    fi_srx_context(domain: fid_domain, attr: *mut fi_rx_attr, out: *mut *mut fid_ep) -> c_int = ops.srx_ctx(null_mut());
    fi_mr_regattr(domain: fid_domain, attr: *const fi_mr_attr, flags: u64, out: *mut *mut fid_mr) -> c_int
        = mr.regattr();

    fi_av_insert(av: fid_av, names: *const c_void, count: usize, out: *mut fi_addr_t) -> c_int
        = ops.insert(0, null_mut());
    fi_av_remove(av: fid_av, addresses: *mut fi_addr_t, count: usize) -> c_int = ops.remove(0);

    fi_eq_read(eq: fid_eq, event: *mut u32, entry: *mut c_void, len: usize) -> isize = ops.read(0);
    fi_eq_readerr(eq: fid_eq, entry: *mut fi_eq_err_entry) -> isize = ops.readerr(0);
    fi_cq_read(cq: fid_cq, entries: *mut c_void, count: usize) -> isize = ops.read();
    fi_cq_readerr(cq: fid_cq, entry: *mut fi_cq_err_entry) -> isize = ops.readerr(0);

    fi_setopt(ep: fid_ep, level: c_int, name: c_int, value: *const c_void, len: usize) -> c_int = ops.setopt();
    fi_getopt(ep: fid_ep, level: c_int, name: c_int, value: *mut c_void, len: *mut usize) -> c_int = ops.getopt();
    fi_getname(endpoint: fid_pep, name: *mut c_void, len: *mut usize) -> c_int = cm.getname();
    fi_getpeer(ep: fid_ep, name: *mut c_void, len: *mut usize) -> c_int = cm.getpeer();
    fi_listen(listener: fid_pep) -> c_int = cm.listen();
    fi_reject(listener: fid_pep, request: *mut fid, data: *const c_void, len: usize) -> c_int = cm.reject();
    fi_connect(ep: fid_ep, name: *const c_void, data: *const c_void, len: usize) -> c_int = cm.connect();
    fi_accept(ep: fid_ep, data: *const c_void, len: usize) -> c_int = cm.accept();
    fi_shutdown(ep: fid_ep) -> c_int = cm.shutdown(0);

    fi_recv(ep: fid_ep, start: *mut c_void, len: usize, desc: *mut c_void, from: fi_addr_t, context: *mut c_void)
        -> isize = msg.recv();
    fi_send(ep: fid_ep, start: *const c_void, len: usize, desc: *mut c_void, to: fi_addr_t, context: *mut c_void)
        -> isize = msg.send();
    fi_sendv(ep: fid_ep, parts: *const iovec, descs: *mut *mut c_void, count: usize, to: fi_addr_t, context: *mut c_void)
        -> isize = msg.sendv();
    fi_inject(ep: fid_ep, start: *const c_void, len: usize, to: fi_addr_t) -> isize = msg.inject();
    fi_readmsg(ep: fid_ep, message: *const fi_msg_rma, flags: u64) -> isize = rma.readmsg();
    fi_writemsg(ep: fid_ep, message: *const fi_msg_rma, flags: u64) -> isize = rma.writemsg();
}
