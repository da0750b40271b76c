//! The library's life from `cci_init` to `cci_finalize`: its devices, and creating and destroying endpoints.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::{env, ptr};

use parking_lot::Mutex;

use crate::abi::{self, PublicDevice};
use crate::endpoint::Endpoint;
use crate::ffi::{self, Out, Result, guard};
use crate::status::Status;

/// CCI's programs count on a send to a stalled peer failing in the end. Shorter would fail peers that are only slow.
const SEND_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);

static LIBRARY: Mutex<Option<Library>> = Mutex::new(None);

struct Library {
    /// The calls of `cci_init` that no `cci_finalize` has matched.
    users: usize,
    /// By address. Endpoints point to `devices`, so this field comes first and is dropped first.
    endpoints: HashMap<*const c_void, Arc<Endpoint>>,
    devices: Vec<Device>,
    /// The NULL-ended array that `cci_get_devices` gives.
    list: Vec<*const PublicDevice>,
    ignore_rights: bool,
}

// SAFETY: its pointers lead to memory that it owns, and that never changes.
unsafe impl Send for Library {}

struct Device {
    public: PublicDevice,
    inner: fabricci::Device,
    _strings: Vec<CString>,
    _argv: Vec<*const c_char>,
}

impl Device {
    fn new(inner: fabricci::Device) -> Self {
        let info = match inner.provider() {
            Some(provider) => format!("{} on the libfabric provider {provider}", inner.uri()),
            None if inner.transport() == fabricci::Transport::Sm => "shared memory".into(),
            None => format!("{} on plain sockets", inner.uri()),
        };
        let texts = [inner.name().into(), inner.transport().name().into(), info].into_iter();
        let texts = texts.chain(inner.settings().map(|(key, value)| format!("{key}={value}")));
        let strings: Vec<_> = texts.map(|text| CString::new(text).unwrap_or_default()).collect();
        let argv: Vec<_> = strings[3..].iter().map(|pair| pair.as_ptr()).chain([ptr::null()]).collect();
        let public = PublicDevice {
            name: strings[0].as_ptr(),
            transport: strings[1].as_ptr(),
            up: inner.is_up().into(),
            info: strings[2].as_ptr(),
            conf_argv: argv.as_ptr(),
            max_send_size: inner.max_send_size() as u32,
            rate: inner.rate().unwrap_or(0),
            pci: inner.pci().unwrap_or([u32::MAX; 4]),
        };
        Self { public, inner, _strings: strings, _argv: argv }
    }
}

impl Library {
    fn new() -> Result<Self> {
        let devices: Vec<_> = fabricci::devices()?.into_iter().map(Device::new).collect();
        let list = devices.iter().map(|device| &raw const device.public).chain([ptr::null()]).collect();
        let ignore_rights = env::var("CCI_RMA_RIGHTS").is_ok_and(|value| value.trim().eq_ignore_ascii_case("ignore"));
        Ok(Self { users: 0, endpoints: HashMap::new(), devices, list, ignore_rights })
    }

    fn with<R>(f: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        f(LIBRARY.lock().as_mut().ok_or(Status::ENODEV)?)
    }

    /// The device at this address, or the default one for NULL.
    fn device(&self, public: *const PublicDevice) -> Result<&Device> {
        if public.is_null() {
            return self.devices.iter().find(|device| device.inner.is_up()).ok_or(Status::ENODEV);
        }
        let device = self.devices.iter().find(|device| ptr::eq(&device.public, public)).ok_or(Status::EINVAL)?;
        if device.inner.is_up() { Ok(device) } else { Err(Status::ENETDOWN) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_init(abi_version: u32, _flags: u32, capabilities: *mut u32) -> Status {
    guard(|| {
        // SAFETY: the header's conditions.
        let capabilities = unsafe { Out::new(capabilities)? };
        if abi_version != abi::ABI_VERSION {
            return Err(Status::EINVAL);
        }
        let mut state = LIBRARY.lock();
        let library = match &mut *state {
            Some(library) => library,
            none => none.insert(Library::new()?),
        };
        library.users += 1;
        capabilities.set(0);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cci_finalize() -> Status {
    guard(|| {
        let mut state = LIBRARY.lock();
        let library = state.as_mut().ok_or(Status::ERROR)?;
        library.users -= 1;
        if library.users == 0 {
            *state = None;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_get_devices(devices: *mut *const *const PublicDevice) -> Status {
    guard(|| {
        // SAFETY: the header's conditions.
        let devices = unsafe { Out::new(devices)? };
        devices.set(Library::with(|library| Ok(library.list.as_ptr()))?);
        Ok(())
    })
}

fn open(named: *const PublicDevice, service: Option<&str>, out: Out<*const c_void>, fd: Option<Out<c_int>>) -> Result {
    Library::with(|library| {
        let device = library.device(named)?;
        let builder = fabricci::Endpoint::builder().send_timeout(Some(SEND_TIMEOUT)).half_handles(true);
        let inner = match service {
            Some(service) => builder.device(&device.inner).bind(&device.inner.uri_at(service)?)?,
            None if named.is_null() => builder.open()?,
            None => builder.device(&device.inner).open()?,
        };
        // The descriptor is made only on request, since it makes every empty poll dearer.
        if let Some(fd) = fd {
            fd.set(inner.as_raw_fd());
        }
        let endpoint = Endpoint::new(&device.public, inner, library.ignore_rights);
        out.set(endpoint.as_c());
        library.endpoints.insert(endpoint.as_c(), endpoint);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_create_endpoint(
    device: *const PublicDevice,
    _flags: c_int,
    endpoint: *mut *const c_void,
    fd: *mut c_int,
) -> Status {
    // SAFETY: the header's conditions.
    guard(|| unsafe { open(device, None, Out::new(endpoint)?, Out::new(fd).ok()) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_create_endpoint_at(
    device: *const PublicDevice,
    service: *const c_char,
    _flags: c_int,
    endpoint: *mut *const c_void,
    fd: *mut c_int,
) -> Status {
    guard(|| {
        ffi::non_null(device)?;
        // SAFETY: the header's conditions.
        unsafe { open(device, Some(&ffi::text(service)?), Out::new(endpoint)?, Out::new(fd).ok()) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cci_destroy_endpoint(endpoint: *const c_void) -> Status {
    guard(|| {
        ffi::non_null(endpoint)?;
        // The drop may wait for the linger, so it comes after the library's lock is released.
        Library::with(|library| library.endpoints.remove(&endpoint).ok_or(Status::EINVAL)).map(drop)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_arm_os_handle(endpoint: *const c_void, _flags: c_int) -> Status {
    // SAFETY: the header's conditions.
    guard(|| unsafe { ffi::object::<Endpoint>(endpoint) }.map(drop))
}
