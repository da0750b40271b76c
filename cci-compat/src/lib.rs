//! libcci: the CCI 2 C interface, as a thin layer on the `fabricci` crate.
//!
//! `include/cci.h` is the reference for every exported function. Each has the same safety condition: a pointer is
//! NULL, or points to what the header says, and an object is not used after its end.
#![allow(unsafe_code)]

mod abi;
mod connection;
mod endpoint;
mod event_pool;
mod ffi;
mod status;

/// The exported functions, by subject. The modules above hold the objects that they work on.
mod calls {
    mod connection;
    mod event;
    mod library;
    mod options;
    mod rma;
}
