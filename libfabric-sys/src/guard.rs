//! Undoes what providers and their libraries do to the process as they start.
//!
//! Only changes that are recognisably theirs are undone, since another thread may be making its own.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsString, c_int};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{env, mem};

const LIBRARIES: [&str; 3] = ["libfabric", "libinfinipath", "libpsm"];
const VARIABLES: [&str; 7] = ["FI_", "PSM", "IPATH_", "HFI_", "RDMAV_", "IBV_", "MLX"];

/// The variables that providers set as they start and read again when they open a device.
const READ_LATER: [(&str, &str); 2] = [("psm2", "PSM2_MULTI_EP"), ("opx", "FI_OPX_NO_CPUAFFINITY")];
/// The variables that cxi sets as it starts. They stay, since libfabric reads them at each registration, also at those of
/// its other users in the process.
const READ_ALWAYS: [&str; 2] = ["FI_HMEM_CUDA_USE_DMABUF", "FI_HMEM_ROCR_USE_DMABUF"];
/// The setting that keeps rxm from cutting a message into segments. It is read as an endpoint opens.
const RXM_UNSEGMENTED: (&str, &str) = ("FI_OFI_RXM_SAR_LIMIT", "0");

struct OwnSettings {
    /// Those of them that a provider has set.
    values: BTreeMap<OsString, OsString>,
    /// Those that are in place on its behalf, and the threads that need them.
    in_place: Vec<OsString>,
    users: usize,
}

fn own_settings() -> MutexGuard<'static, OwnSettings> {
    static OWN: Mutex<OwnSettings> =
        Mutex::new(OwnSettings { values: BTreeMap::new(), in_place: Vec::new(), users: 0 });
    OWN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `open` with the settings in place that `provider` made for itself, and that [`tidily`] undid.
///
/// Like the provider's own change, this can race with another thread's `getenv`.
pub fn with_own_settings<R>(provider: &str, open: impl FnOnce() -> R) -> R {
    let names: Vec<_> =
        READ_LATER.iter().filter(|(its, _)| *its == provider).map(|(_, name)| OsString::from(name)).collect();
    if names.is_empty() {
        return open();
    }
    let settings = names.into_iter().filter_map(|name| own_settings().values.get(&name).cloned().map(|it| (name, it)));
    with_settings(settings.collect(), open)
}

/// Runs `open`, in which rxm's new endpoints send each message whole, unless the user has set a limit.
///
/// Like a provider's own change, this can race with another thread's `getenv`.
pub fn without_rxm_segments<R>(open: impl FnOnce() -> R) -> R {
    with_settings(vec![(RXM_UNSEGMENTED.0.into(), RXM_UNSEGMENTED.1.into())], open)
}

/// Runs `open` with these values for the variables that have none.
fn with_settings<R>(settings: Vec<(OsString, OsString)>, open: impl FnOnce() -> R) -> R {
    let mut own = own_settings();
    own.users += 1;
    for (name, value) in settings.into_iter().filter(|(name, _)| env::var_os(name).is_none()) {
        // SAFETY: providers make the same call as they start, and the program has asked for one that needs this.
        unsafe { env::set_var(&name, value) };
        own.in_place.push(name);
    }
    drop(own);
    let result = open();
    let mut own = own_settings();
    own.users -= 1;
    if own.users == 0 {
        // SAFETY: as above.
        own.in_place.drain(..).for_each(|name| unsafe { env::remove_var(name) });
    }
    result
}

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
        if READ_LATER.iter().any(|(_, known)| name == known) {
            // Providers only ever add these, so any other change is that of `with_own_settings`.
            let (mut own, None, Some(value)) = (own_settings(), before.get(name), after.get(name)) else { continue };
            own.values.insert(name.clone(), value.clone());
            match own.users {
                // SAFETY: as below.
                0 => unsafe { env::remove_var(name) },
                _ => own.in_place.push(name.clone()),
            }
            continue;
        }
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
    // Another thread may be setting rxm's on purpose.
    let is_left = |name: &OsString| name == RXM_UNSEGMENTED.0 || READ_ALWAYS.iter().any(|known| name == known);
    env::vars_os().filter(|(name, _)| theirs(name) && !is_left(name)).collect()
}
