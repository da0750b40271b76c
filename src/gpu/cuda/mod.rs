//! NVIDIA's driver: loading it, and asking it about GPUs and addresses.
#![allow(unsafe_code)]

mod bindings;
mod context;
mod stream;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use bindings::*;
pub(crate) use context::Context;
pub(crate) use stream::Allocation;
pub(super) use stream::{CudaStream, PinnedMemory, with_stream};

use crate::error::{Error, Result};
use crate::os::process::OwnerProcess;

/// The process in which we started the driver. A forked child inherits the driver's state, but not its threads.
static STARTED_IN: OnceLock<OwnerProcess> = OnceLock::new();

fn unavailable(reason: String) -> Error {
    Error::Unavailable { what: "CUDA".into(), reason }
}

/// The driver, which is never unloaded. A failure is not remembered.
fn load() -> Result<&'static DriverApi> {
    static LOADED: OnceLock<DriverApi> = OnceLock::new();
    if STARTED_IN.get().is_some_and(|origin| !origin.is_current()) {
        return Err(unavailable("this process was forked after its parent had started the driver".into()));
    }
    if let Some(driver) = LOADED.get() {
        return Ok(driver);
    }
    let driver = DriverApi::open().map_err(|error| unavailable(format!("{error}: install NVIDIA's driver")))?;
    Ok(LOADED.get_or_init(|| driver))
}

fn start() -> Result<&'static DriverApi> {
    let driver = load()?;
    // SAFETY: it may be called any number of times, from any thread.
    match unsafe { (driver.cuInit)(0) } {
        CUDA_SUCCESS => STARTED_IN.get_or_init(OwnerProcess::current),
        code => return Err(unavailable(format!("the driver does not start: {}", driver.describe(code)))),
    };
    Ok(driver)
}

/// What the driver knows of an address in a GPU's memory.
struct PointerInfo {
    ordinal: u32,
    /// It migrates, so the processor can touch it too.
    is_managed: bool,
    /// Memory lies behind it, which need not be so for a reserved address.
    is_mapped: bool,
    /// The address after its allocation.
    end: u64,
}

impl DriverApi {
    fn describe(&self, code: CUresult) -> String {
        let [name, meaning] = [self.cuGetErrorName, self.cuGetErrorString].map(|look_up| {
            let mut text: *const c_char = std::ptr::null();
            // SAFETY: it stores a string that lives for ever, or null for a code that it does not know.
            unsafe {
                look_up(code, &mut text);
                (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
            }
        });
        name.zip(meaning).map_or_else(|| format!("CUDA error {code}"), |(name, meaning)| format!("{meaning} ({name})"))
    }

    /// `action` completes "cannot ".
    fn check(&self, code: CUresult, action: &str) -> Result<()> {
        match code {
            CUDA_SUCCESS => Ok(()),
            CUDA_ERROR_OUT_OF_MEMORY => Err(Error::Exhausted { action: action.into(), reason: self.describe(code) }),
            _ => Err(Error::System { action: action.into(), reason: self.describe(code) }),
        }
    }

    fn device(&self, ordinal: u32) -> Result<CUdevice> {
        let mut device = 0;
        // SAFETY: the pointer is valid for the call.
        let code = unsafe { (self.cuDeviceGet)(&mut device, ordinal as c_int) };
        self.check(code, &format!("find the GPU cuda:{ordinal}")).map(|()| device)
    }

    /// `None` for the host's memory, and for no memory at all.
    fn pointer_info(&self, address: u64) -> Result<Option<PointerInfo>, CUresult> {
        let (mut memory_type, mut is_managed, mut ordinal, mut start, mut size) = (0u32, 0u32, 0u32, 0u64, 0usize);
        let mut is_mapped = 0u32;
        let mut attributes = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_MAPPED,
        ];
        let mut values: [*mut c_void; 6] = [
            (&raw mut memory_type).cast(),
            (&raw mut is_managed).cast(),
            (&raw mut ordinal).cast(),
            (&raw mut start).cast(),
            (&raw mut size).cast(),
            (&raw mut is_mapped).cast(),
        ];
        // SAFETY: each value has room for its attribute, and any address may be asked about.
        match unsafe { (self.cuPointerGetAttributes)(6, attributes.as_mut_ptr(), values.as_mut_ptr(), address) } {
            CUDA_SUCCESS if memory_type != CU_MEMORYTYPE_DEVICE && is_managed == 0 => Ok(None),
            CUDA_SUCCESS => Ok(Some(PointerInfo {
                ordinal,
                is_managed: is_managed != 0,
                is_mapped: is_mapped != 0,
                end: start + size as u64,
            })),
            code => Err(code),
        }
    }

    fn look_up(&self, address: u64) -> Result<Option<PointerInfo>> {
        let action = || format!("ask the CUDA driver about the address {address:#x}");
        self.pointer_info(address).or_else(|code| self.check(code, &action()).map(|()| None))
    }
}

pub(super) fn count() -> Result<u32> {
    let (driver, mut count) = (start()?, 0);
    // SAFETY: the pointer is valid for the call.
    driver.check(unsafe { (driver.cuDeviceGetCount)(&mut count) }, "count the GPUs")?;
    if count > 0 { Ok(count as u32) } else { Err(unavailable("the driver shows no GPU".into())) }
}

pub(super) fn name(ordinal: u32) -> Result<String> {
    let (driver, mut name) = (start()?, [0u8; 256]);
    // SAFETY: it writes at most the length that it is given.
    let code = unsafe { (driver.cuDeviceGetName)(name.as_mut_ptr().cast(), 255, driver.device(ordinal)?) };
    driver.check(code, "get a GPU's name")?;
    Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
}

/// See [`super::locate`].
pub(super) fn locate(address: u64, len: usize) -> Result<u32> {
    let Some(PointerInfo { ordinal, end, .. }) = start()?.look_up(address)? else {
        let reason = "it is the host's memory, which register takes, or has been freed";
        return Err(Error::invalid(format!("the address {address:#x} is not in a GPU's memory: {reason}")));
    };
    let room = end.saturating_sub(address);
    if len as u64 > room {
        let limit = format!("the end of their GPU allocation, which has {room} left");
        return Err(Error::invalid(format!("{len} bytes at {address:#x} reach past {limit}")));
    }
    Ok(ordinal)
}

/// See [`super::owner_of`].
pub(super) fn owner_of(address: u64) -> Option<u32> {
    // A driver that nobody has started answers with an error, and has no memory.
    let driver = DriverApi::is_loaded().then(load)?.ok()?;
    driver.pointer_info(address).ok()?.filter(|found| !found.is_managed).map(|found| found.ordinal)
}
