//! Opens libfabric, once, and binds its exported functions.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, OnceLock, PoisonError};

use crate::{API_VERSION, fi_fabric_attr, fi_info, fi_param, fid_fabric, tidily};

/// libfabric's exported functions. Each is described in the manual page of its name.
#[allow(missing_docs)]
pub struct Library {
    pub fi_version: unsafe extern "C" fn() -> u32,
    pub fi_strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    pub fi_getinfo:
        unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int,
    pub fi_dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub fi_freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fi_fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    pub fi_getparams: unsafe extern "C" fn(*mut *mut fi_param, *mut c_int) -> c_int,
    pub fi_freeparams: unsafe extern "C" fn(*mut fi_param),
}

static FALLBACK: OnceLock<CString> = OnceLock::new();

/// Names a copy of libfabric for [`load`] to take if the host's is missing or too old. Only the first call counts.
pub fn set_fallback(path: CString) {
    _ = FALLBACK.set(path);
}

/// Loads `libfabric.so.1` and starts its providers. It is never unloaded. A failure is not remembered.
pub fn load() -> Result<&'static Library, String> {
    static LOADED: OnceLock<Library> = OnceLock::new();
    static LOADING: Mutex<()> = Mutex::new(());
    if let Some(library) = LOADED.get() {
        return Ok(library);
    }
    let _alone = LOADING.lock().unwrap_or_else(PoisonError::into_inner);
    match LOADED.get() {
        Some(library) => Ok(library),
        None => tidily(open_hosts_or_fallback).map(|library| LOADED.get_or_init(|| library)),
    }
}

fn open_hosts_or_fallback() -> Result<Library, String> {
    open(c"libfabric.so.1").or_else(|hosts| match FALLBACK.get() {
        Some(path) if !is_in_global_scope() => {
            open(path).map_err(|cause| format!("{hosts}, and the copy that stands in for it fails too: {cause}"))
        }
        _ => Err(hosts),
    })
}

/// Whether the program links a libfabric. A second copy's calls to its own functions would then reach that one.
fn is_in_global_scope() -> bool {
    // SAFETY: the name is a C string.
    !unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"fi_version".as_ptr()) }.is_null()
}

fn open(name: &CStr) -> Result<Library, String> {
    // SAFETY: the name is a C string, and libfabric's constructors need nothing of us.
    let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
    if handle.is_null() {
        return Err(last_error());
    }
    // SAFETY: each field has the type of that version of its symbol. The versions are those of 1.17's structs.
    let library = unsafe {
        Library {
            fi_version: symbol(handle, c"fi_version", c"FABRIC_1.0")?,
            fi_strerror: symbol(handle, c"fi_strerror", c"FABRIC_1.0")?,
            fi_getinfo: symbol(handle, c"fi_getinfo", c"FABRIC_1.3")?,
            fi_dupinfo: symbol(handle, c"fi_dupinfo", c"FABRIC_1.3")?,
            fi_freeinfo: symbol(handle, c"fi_freeinfo", c"FABRIC_1.3")?,
            fi_fabric: symbol(handle, c"fi_fabric", c"FABRIC_1.1")?,
            fi_getparams: symbol(handle, c"fi_getparams", c"FABRIC_1.0")?,
            fi_freeparams: symbol(handle, c"fi_freeparams", c"FABRIC_1.0")?,
        }
    };
    // SAFETY: it takes no arguments.
    let version = unsafe { (library.fi_version)() };
    if version < API_VERSION {
        return Err(format!("version {}.{} is older than 1.17", version >> 16, version & 0xffff));
    }
    let mut list = null_mut();
    // SAFETY: this form of the call needs no hints, and its list is ours to free. Being the first, it starts the
    // providers.
    unsafe {
        if (library.fi_getinfo)(API_VERSION, null(), null(), crate::FI_PROV_ATTR_ONLY, null(), &mut list) == 0 {
            (library.fi_freeinfo)(list);
        }
    }
    Ok(library)
}

/// # Safety
/// `F` must be the function pointer type of the symbol.
unsafe fn symbol<F>(handle: *mut c_void, name: &CStr, version: &CStr) -> Result<F, String> {
    // SAFETY: the handle is open, and the caller vouches for the type.
    unsafe {
        let address = libc::dlvsym(handle, name.as_ptr(), version.as_ptr());
        if address.is_null() { Err(last_error()) } else { Ok(std::mem::transmute_copy(&address)) }
    }
}

fn last_error() -> String {
    // SAFETY: the text is this thread's, and lives until its next call to the loader.
    unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text).to_string_lossy().into_owned()) }
        .unwrap_or_else(|| "the dynamic loader gave no reason".into())
}
