//! What takes the place of TLS in a build without it. No value of these types can exist.

use std::sync::Arc;

use rustix::io::Errno;

use super::reader::{ReadError, WireRead};
use crate::encryption::CertificateFiles;
use crate::error::{Error, Result};
use crate::key::Binding;
use crate::link::Secured;
use crate::memory::{Destination, Span};
use crate::os::tcp::TcpSocket;

pub(crate) enum Tls {}

impl Tls {
    pub(crate) fn new(_: Option<&CertificateFiles>) -> Result<Arc<Self>> {
        let reason = "fabricci was built without its tls feature: turn that on, or use a key with encryption off";
        Err(Error::Unavailable { what: "encryption".into(), reason: reason.into() })
    }
}

pub(super) enum Session {}

impl Session {
    pub(super) fn client(tls: &Tls, _: &str) -> Result<Self, String> {
        match *tls {}
    }

    pub(super) fn server(tls: &Tls) -> Self {
        match *tls {}
    }

    pub(super) fn is_handshaking(&self) -> bool {
        match *self {}
    }

    pub(super) fn binding(&self) -> &Binding {
        match *self {}
    }

    pub(super) fn take_failure(&mut self) -> Option<ReadError> {
        match *self {}
    }

    pub(super) fn is_greeted(&self) -> bool {
        match *self {}
    }

    pub(super) fn take_wire_read(&mut self) -> WireRead {
        match *self {}
    }

    pub(super) fn handshake(&mut self, _: &TcpSocket, _: &mut [u8]) -> Result<Secured, Errno> {
        match *self {}
    }

    pub(super) fn read(&mut self, _: &TcpSocket, _: &mut [Destination<'_>], _: &mut [u8]) -> Result<usize, Errno> {
        match *self {}
    }

    pub(super) fn write(&mut self, _: &TcpSocket, _: &[Span<'_>], _: bool, _: &mut [u8]) -> Result<usize, Errno> {
        match *self {}
    }
}
