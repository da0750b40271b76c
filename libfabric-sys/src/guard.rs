//! Undoes what providers and their libraries do to the process as they start.
//!
//! Only changes that are recognisably theirs are undone, since another thread may be making its own.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsString, c_int};
use std::ptr::{null, null_mut};
use std::{env, mem};

const LIBRARIES: [&str; 3] = ["libfabric", "libinfinipath", "libpsm"];
const VARIABLES: [&str; 7] = ["FI_", "PSM", "IPATH_", "HFI_", "RDMAV_", "IBV_", "MLX"];

/// Runs `start`, then puts back the signal handlers and environment variables that libfabric changed meanwhile.
pub fn tidily<R>(start: impl FnOnce() -> R) -> R {
    let actions: Vec<_> = (1..32).map(|signal| (signal, action(signal))).collect();
    let before = variables();
    let result = start();
    for (signal, old) in actions {
        let handler = action(signal).sa_sigaction;
        if handler != old.sa_sigaction && is_theirs(handler) {
            // SAFETY: this is the action that the process had.
            unsafe { libc::sigaction(signal, &old, null_mut()) };
        }
    }
    let after = variables();
    for name in after.keys().chain(before.keys()).filter(|name| before.get(*name) != after.get(*name)) {
        // SAFETY: this is reached only where a provider has just made the same kind of call, and glibc frees no
        // string that a reader may hold.
        unsafe {
            match before.get(name) {
                Some(value) => env::set_var(name, value),
                None => env::remove_var(name),
            }
        }
    }
    result
}

fn action(signal: c_int) -> libc::sigaction {
    // SAFETY: zeros are a valid action, and the call only reads the current one.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal, null(), &mut action);
        action
    }
}

fn is_theirs(handler: libc::sighandler_t) -> bool {
    // SAFETY: `dladdr` takes any address, and on success names a file that is still loaded.
    let path = unsafe {
        let mut place: libc::Dl_info = mem::zeroed();
        if libc::dladdr(handler as *const _, &mut place) == 0 || place.dli_fname.is_null() {
            return false;
        }
        CStr::from_ptr(place.dli_fname).to_string_lossy()
    };
    let file = path.rsplit('/').next().unwrap_or_default();
    LIBRARIES.iter().any(|library| file.starts_with(library)) || file.ends_with("-fi.so")
}

fn variables() -> BTreeMap<OsString, OsString> {
    let theirs = |name: &OsString| VARIABLES.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()));
    env::vars_os().filter(|(name, _)| theirs(name)).collect()
}
