//! The library's life from `cci_init` to `cci_finalize`: its devices, and its list of endpoints.

use std::collections::HashMap;
use std::ffi::{CString, c_char, c_void};
use std::sync::Arc;
use std::{env, ptr};

use parking_lot::Mutex;

use crate::abi;
use crate::endpoint::Endpoint;
use crate::ffi::{Out, Result, guard};
use crate::status::Status;

static LIBRARY: Mutex<Option<Library>> = Mutex::new(None);

pub struct Library {
    /// The calls of `cci_init` that no `cci_finalize` has matched.
    users: usize,
    /// By address. They come before the devices that they point to, so that they are dropped first.
    endpoints: HashMap<usize, Arc<Endpoint>>,
    devices: Vec<Device>,
    /// The NULL-ended array that `cci_get_devices` gives.
    list: Vec<*const abi::Device>,
    pub ignore_rights: bool,
}

// SAFETY: its pointers lead to memory that it owns, and that never changes.
unsafe impl Send for Library {}

pub struct Device {
    pub public: abi::Device,
    pub inner: fabricci::Device,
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
        let public = abi::Device {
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

    pub fn with<R>(f: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        f(LIBRARY.lock().as_mut().ok_or(Status::ENODEV)?)
    }

    /// The device at this address, or the default one for NULL.
    pub fn device(&self, public: *const abi::Device) -> Result<&Device> {
        if public.is_null() {
            return self.devices.iter().find(|device| device.inner.is_up()).ok_or(Status::ENODEV);
        }
        let device = self.devices.iter().find(|device| ptr::eq(&device.public, public)).ok_or(Status::EINVAL)?;
        if device.inner.is_up() { Ok(device) } else { Err(Status::ENETDOWN) }
    }

    pub fn add(&mut self, endpoint: Arc<Endpoint>) -> *const c_void {
        let pointer = Arc::as_ptr(&endpoint);
        self.endpoints.insert(pointer as usize, endpoint);
        pointer.cast()
    }

    pub fn remove(&mut self, endpoint: *const c_void) -> Result<Arc<Endpoint>> {
        self.endpoints.remove(&(endpoint as usize)).ok_or(Status::EINVAL)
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
unsafe extern "C" fn cci_get_devices(devices: *mut *const *const abi::Device) -> Status {
    guard(|| {
        // SAFETY: the header's conditions.
        let devices = unsafe { Out::new(devices)? };
        devices.set(Library::with(|library| Ok(library.list.as_ptr()))?);
        Ok(())
    })
}
