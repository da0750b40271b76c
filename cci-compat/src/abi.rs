//! The structs and constants of `cci.h`.

use std::ffi::{c_char, c_int, c_uint, c_void};

use fabricci::{Attribute, Completion};

use crate::status::Status;

pub const ABI_VERSION: u32 = 2;

pub const FLAG_BLOCKING: c_int = 1;
pub const FLAG_SILENT: c_int = 8;
pub const FLAG_READ: c_int = 16;
pub const FLAG_WRITE: c_int = 32;
pub const FLAG_FENCE: c_int = 64;

pub const EVENT_SEND: c_uint = 1;
pub const EVENT_RECV: c_uint = 2;
pub const EVENT_CONNECT: c_uint = 3;
pub const EVENT_CONNECT_REQUEST: c_uint = 4;
pub const EVENT_ACCEPT: c_uint = 5;
pub const EVENT_KEEPALIVE_TIMEDOUT: c_uint = 6;
pub const EVENT_DEVICE_FAILED: c_uint = 7;

pub const OPT_ENDPT_SEND_TIMEOUT: c_uint = 0;
pub const OPT_ENDPT_RECV_BUF_COUNT: c_uint = 1;
pub const OPT_ENDPT_SEND_BUF_COUNT: c_uint = 2;
pub const OPT_ENDPT_KEEPALIVE_TIMEOUT: c_uint = 3;
pub const OPT_ENDPT_URI: c_uint = 4;
pub const OPT_ENDPT_RMA_ALIGN: c_uint = 5;
pub const OPT_CONN_SEND_TIMEOUT: c_uint = 6;
pub const OPT_CONN_KEEPALIVE_TIMEOUT: c_uint = 7;

pub fn attribute_from_c(attribute: c_uint) -> Result<Attribute, Status> {
    match attribute {
        0 => Ok(Attribute::ReliableOrdered),
        1 => Ok(Attribute::ReliableUnordered),
        2 => Ok(Attribute::Unreliable),
        3 | 4 => Err(Status::NOT_IMPLEMENTED),
        _ => Err(Status::EINVAL),
    }
}

pub fn attribute_to_c(attribute: Attribute) -> c_uint {
    match attribute {
        Attribute::ReliableOrdered => 0,
        Attribute::ReliableUnordered => 1,
        _ => 2,
    }
}

/// Programs pass unrelated bits in `flags`, so those are ignored.
#[inline]
pub fn completion(context: *const c_void, flags: c_int) -> Completion {
    if flags & FLAG_BLOCKING != 0 {
        Completion::Blocking
    } else if flags & FLAG_SILENT != 0 {
        Completion::Silent(context as u64)
    } else {
        Completion::Event(context as u64)
    }
}

#[repr(C)]
pub struct PublicDevice {
    pub name: *const c_char,
    pub transport: *const c_char,
    pub up: c_uint,
    pub info: *const c_char,
    pub conf_argv: *const *const c_char,
    pub max_send_size: u32,
    pub rate: u64,
    pub pci: [u32; 4],
}

#[repr(C)]
pub struct PublicConnection {
    pub max_send_size: u32,
    pub endpoint: *const c_void,
    pub attribute: c_uint,
    pub context: *const c_void,
}

pub type Handle = [u8; 32];
pub type Alignment = [u32; 6];

/// `union cci_event`. Its members are written field by field, so that their padding stays zero.
#[repr(C)]
pub union Event {
    pub kind: c_uint,
    pub send: SendEvent,
    pub recv: RecvEvent,
    pub opened: OpenedEvent,
    pub request: RequestEvent,
    pub about: ObjectEvent,
    pub bytes: [u8; 24],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct SendEvent {
    kind: c_uint,
    pub status: Status,
    pub connection: *const c_void,
    pub context: *const c_void,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct RecvEvent {
    kind: c_uint,
    pub len: u32,
    pub ptr: *const u8,
    pub connection: *const c_void,
}

/// A connect or an accept event.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct OpenedEvent {
    kind: c_uint,
    pub status: Status,
    pub context: *const c_void,
    pub connection: *const c_void,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct RequestEvent {
    kind: c_uint,
    pub data_len: u32,
    pub data_ptr: *const u8,
    pub attribute: c_uint,
}

/// A keepalive event, about a connection, or a device failure, about an endpoint.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ObjectEvent {
    kind: c_uint,
    pub object: *const c_void,
}
