//! The tests' own use of the CUDA driver, or of the stand-in for it: they own memory as a program would.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::ffi::{CStr, CString, c_char, c_long, c_void};
use std::ops::Deref;
use std::process::Command;
use std::ptr::null_mut;
use std::sync::{Mutex, Once, OnceLock};

use fabricci::GpuMemory;

use crate::support::*;

/// With `1`, the tests that need no stalled or failing GPU use the machine's own driver.
const REAL: &str = "FABRICCI_REAL_GPU";
/// Tells a test's process which library to load.
pub const LIBRARY: &str = "FABRICCI_TEST_CUDA";

/// Builds the stand-in for a version of CUDA, and gives its path.
pub fn stand_in(version: u32) -> String {
    static BUILT: Mutex<Option<HashSet<u32>>> = Mutex::new(None);
    let (folder, mut built) = (format!("{}/cuda-{version}", env!("CARGO_TARGET_TMPDIR")), BUILT.lock().unwrap());
    if built.get_or_insert_default().insert(version) {
        // Tests run in a checkout, which need not be the one that built them.
        let script = "tests/gpu/stand-in";
        assert!(Command::new(script).args([&folder, &version.to_string()]).status().unwrap().success());
    }
    format!("{folder}/libcuda.so.1")
}

/// Runs `test` on each link, in a process that can load the driver at `library`.
#[track_caller]
pub fn with_library(library: &str, links: &[String], test: fn(&str)) {
    for link in links {
        let mut child = Process::spawn_with(link, test, |command| command.env(LIBRARY, library));
        child.outcome(9 * PATIENCE).unwrap_or_else(|how| panic!("failed on {link} ({how})"));
    }
}

/// For a test that holds on a real GPU too.
#[track_caller]
pub fn on_any_gpu(test: fn(&str)) {
    let is_real = std::env::var(REAL).is_ok_and(|value| value == "1");
    with_library(&if is_real { "libcuda.so.1".into() } else { stand_in(13000) }, &links(), test);
}

/// For a test that stalls, fails or counts.
#[track_caller]
pub fn on_stand_in(test: fn(&str)) {
    with_library(&stand_in(13000), &links(), test);
}

/// Loads the test's driver. From then on it is the one that has the name `libcuda.so.1` in this process.
pub fn load() -> *mut c_void {
    let path = CString::new(std::env::var(LIBRARY).unwrap()).unwrap();
    // SAFETY: the path is a C string.
    let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) };
    assert!(!library.is_null(), "cannot load {path:?}");
    library
}

/// # Safety
/// `F` must be the type of the function.
pub unsafe fn function<F>(name: &CStr) -> F {
    // SAFETY: the handle is open, and the caller vouches for the type.
    unsafe {
        let address = libc::dlsym(load(), name.as_ptr());
        assert!(!address.is_null(), "the driver has no {name:?}");
        std::mem::transmute_copy(&address)
    }
}

/// Calls a function of the driver, which must succeed.
#[macro_export]
macro_rules! cuda {
    ($name:literal, $($argument:expr => $type:ty),*) => {{
        const NAME: &std::ffi::CStr = $name;
        // SAFETY: each use gives the function's own types, and pointers that are valid for it.
        let function: extern "C" fn($($type),*) -> u32 = unsafe { $crate::driver::function(NAME) };
        assert_eq!(function($($argument),*), 0, "{NAME:?} failed");
    }};
}

pub fn context(ordinal: usize) -> usize {
    static CONTEXTS: [OnceLock<usize>; 2] = [const { OnceLock::new() }; 2];
    *CONTEXTS[ordinal].get_or_init(|| {
        let (mut device, mut context) = (0, 0);
        cuda!(c"cuInit", 0 => u32);
        cuda!(c"cuDeviceGet", &mut device => *mut i32, ordinal as i32 => i32);
        cuda!(c"cuDevicePrimaryCtxRetain", &mut context => *mut usize, device => i32);
        context
    })
}

/// Runs `work` with a GPU's context current. At other times none is, as in a thread that has never used CUDA.
pub fn in_context<T>(ordinal: usize, work: impl FnOnce() -> T) -> T {
    let context = context(ordinal);
    cuda!(c"cuCtxPushCurrent_v2", context => usize);
    let outcome = work();
    cuda!(c"cuCtxPopCurrent_v2", &mut null_mut() => *mut *mut c_void);
    outcome
}

pub fn stall(on: bool) {
    // The drops of a test that has failed would wait for the GPU for ever.
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| (report(panic), stall(false)).0));
    });
    // SAFETY: this is its type.
    unsafe { function::<extern "C" fn(i32)>(c"stand_in_stall")(on.into()) }
}

pub fn fail_next_copies() {
    // SAFETY: this is its type.
    unsafe { function::<extern "C" fn(c_long)>(c"stand_in_fail")(1) }
}

pub fn split_allocation_at(address: u64) {
    in_context(0, || cuda!(c"stand_in_split", address => u64));
}

pub fn count(counter: &CStr) -> usize {
    // SAFETY: this is its type.
    unsafe { function::<extern "C" fn(*const c_char) -> c_long>(c"stand_in_count")(counter.as_ptr()) as usize }
}

/// The test's own memory on a GPU. The stand-in aborts if it is freed while a copy uses it.
pub struct Buffer {
    pub address: u64,
    len: usize,
    ordinal: usize,
}

impl Buffer {
    pub fn holding(bytes: &[u8]) -> Self {
        Self::on(0, bytes)
    }

    pub fn on(ordinal: usize, bytes: &[u8]) -> Self {
        let (mut address, len) = (0, bytes.len());
        in_context(ordinal, || cuda!(c"cuMemAlloc_v2", &mut address => *mut u64, len => usize));
        let buffer = Self { address, len, ordinal };
        buffer.set(bytes);
        buffer
    }

    pub fn set(&self, bytes: &[u8]) {
        in_context(self.ordinal, || {
            cuda!(c"cuMemcpy", self.address => u64, bytes.as_ptr() => *const u8, bytes.len() => usize);
            cuda!(c"cuStreamSynchronize", 0 => usize);
        });
    }

    /// What a kernel that was launched now would see.
    pub fn seen(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        let target = bytes.as_mut_ptr();
        in_context(self.ordinal, || cuda!(c"cuMemcpy", target => *mut u8, self.address => u64, self.len => usize));
        bytes
    }

    pub fn memory(&self) -> GpuMemory {
        GpuMemory::cuda(self.address, self.len)
    }

    pub fn register(self, endpoint: &Endpoint, access: Access) -> Subject {
        Subject { region: register(endpoint, self.memory(), access).unwrap(), buffer: Some(self) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        in_context(self.ordinal, || cuda!(c"cuMemFree_v2", self.address => u64));
    }
}

/// The caller drops the region, or its endpoint, before it frees the memory.
pub fn register(endpoint: &Endpoint, memory: GpuMemory, access: Access) -> fabricci::Result<Region> {
    // SAFETY: as above.
    unsafe { endpoint.register_gpu(memory, access) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    Gpu,
    Allocated,
    Adopted,
}

/// A region, on a GPU or not.
pub struct Subject {
    region: Region,
    pub buffer: Option<Buffer>,
}

impl Subject {
    pub fn new(endpoint: &Endpoint, home: Home, bytes: &[u8]) -> Self {
        let region = match home {
            Home::Gpu => return Buffer::holding(bytes).register(endpoint, Access::ReadWrite),
            Home::Adopted => endpoint.adopt(bytes.to_vec(), Access::ReadWrite).unwrap(),
            Home::Allocated => endpoint.allocate(bytes.len(), Access::ReadWrite).unwrap(),
        };
        region.copy_in(0, bytes).unwrap();
        Self { region, buffer: None }
    }

    /// Its bytes, found without the library if they are a GPU's.
    pub fn seen(&self) -> Vec<u8> {
        self.buffer.as_ref().map_or_else(|| self.region.to_vec().unwrap(), Buffer::seen)
    }
}

impl Deref for Subject {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.region
    }
}
