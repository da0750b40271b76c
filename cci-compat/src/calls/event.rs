//! `cci_event_t`: turning the endpoint's events into C ones, answering requests, and taking events back.

use std::ffi::{c_uint, c_void};
use std::ptr;

use fabricci::OwnedEvent as Event;

use crate::abi;
use crate::endpoint::Endpoint;
use crate::event_pool::{Content, EventCell, Request};
use crate::ffi::{self, Out, Result, guard};
use crate::status::Status;

impl Endpoint {
    #[inline(always)]
    fn new_event(&self, kind: c_uint, fill: impl FnOnce(&mut Content)) -> &EventCell {
        self.pool.take(|content| {
            content.endpoint = self.as_c();
            content.event.kind = kind;
            fill(content);
        })
    }

    /// Returns `None` for an event that C has no form of.
    #[inline(always)]
    fn translate(&self, event: Event) -> Option<&EventCell> {
        match event {
            Event::Send { connection, context, result, .. } => {
                let status = result.map_or_else(Status::from, |()| Status::SUCCESS);
                let connection = self.connections.to_c(&connection);
                Some(self.new_event(abi::EVENT_SEND, |content| {
                    content.event.send.status = status;
                    content.event.send.connection = connection;
                    content.event.send.context = context as *const c_void;
                }))
            }
            Event::Recv { connection, data, .. } => {
                let connection = self.connections.to_c(&connection);
                Some(self.new_event(abi::EVENT_RECV, |content| {
                    content.event.recv.len = data.len() as u32;
                    content.event.recv.ptr = data.as_ptr();
                    content.event.recv.connection = connection;
                    content.message = Some(data);
                }))
            }
            other => self.translate_slow(other),
        }
    }

    #[cold]
    fn translate_slow(&self, event: Event) -> Option<&EventCell> {
        let about = |kind, object| self.new_event(kind, |content| content.event.about.object = object);
        let expired = |key: u64| about(abi::EVENT_KEEPALIVE_TIMEDOUT, key as *const c_void);
        match event {
            Event::ConnectRequest(request) => Some(self.new_event(abi::EVENT_CONNECT_REQUEST, |content| {
                content.event.request.data_len = request.payload().len() as u32;
                content.event.request.attribute = abi::attribute_to_c(request.attribute());
                let request = content.request.insert(Box::new(Request::new(request)));
                content.event.request.data_ptr = request.payload.as_ptr().cast();
            })),
            Event::Connect { context, result, .. } => self.opened(abi::EVENT_CONNECT, context, result),
            Event::Accept { context, result, .. } => self.opened(abi::EVENT_ACCEPT, context, result),
            Event::KeepaliveTimedOut { connection, .. } => {
                let key = self.connections.to_c(&connection) as u64;
                self.connections.table.lock().expire(&self.inner, key).map(expired)
            }
            Event::Disconnected { connection, reason, .. } => {
                let key = self.connections.to_c(&connection) as u64;
                let mut table = self.connections.table.lock();
                table.note_end(&self.inner, key, reason);
                table.expire_due(&self.inner).map(expired)
            }
            Event::Wake { .. } => self.connections.table.lock().expire_due(&self.inner).map(expired),
            Event::DeviceFailed { error, .. } => {
                tracing::warn!("{error}");
                Some(about(abi::EVENT_DEVICE_FAILED, self.as_c()))
            }
            _ => None,
        }
    }

    fn opened(&self, kind: c_uint, key: u64, result: fabricci::Result<fabricci::Connection>) -> Option<&EventCell> {
        let (status, context, connection) = match result {
            Ok(inner) => (Status::SUCCESS, self.connections.establish(&inner)?, key as *const c_void),
            Err(error) => (error.into(), self.connections.abandon(key), ptr::null()),
        };
        Some(self.new_event(kind, |content| {
            content.event.opened.status = status;
            content.event.opened.context = context as *const c_void;
            content.event.opened.connection = connection;
        }))
    }
}

/// # Safety
/// `event` is NULL, or an event of a live endpoint that no other thread is calling the library with.
#[inline(always)]
unsafe fn held<'a>(event: *const EventCell) -> Result<(&'a Endpoint, &'a mut Content)> {
    // SAFETY: the caller vouches for the cell, in which `new_event` stored the address of the endpoint that owns it.
    unsafe {
        let content = ffi::non_null(event)?.as_ref().content().ok_or(Status::EINVAL)?;
        Ok((&*content.endpoint.cast(), content))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_get_event(endpoint: *const c_void, event: *mut *const EventCell) -> Status {
    guard(|| {
        // SAFETY: the header's conditions.
        let (endpoint, out) = unsafe { (ffi::object::<Endpoint>(endpoint)?, Out::new(event)?) };
        let mut cell = None;
        while cell.is_none() {
            let Some(event) = endpoint.inner.get_event() else { break };
            cell = endpoint.translate(event);
        }
        // Programs test the pointer in place of the status.
        out.set(cell.map_or(ptr::null(), ptr::from_ref));
        cell.map(drop).ok_or(Status::EAGAIN)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_return_event(event: *const EventCell) -> Status {
    guard(|| {
        // SAFETY: the header's conditions.
        let (endpoint, _) = unsafe { held(event)? };
        // SAFETY: `held` found the cell held, and the program has given it up.
        unsafe { endpoint.pool.give_back(&*event) };
        Ok(())
    })
}

fn take_request(content: &mut Content) -> Result<fabricci::ConnectRequest> {
    content.request.as_mut().and_then(|request| request.unanswered.take()).ok_or(Status::EINVAL)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_accept(event: *const EventCell, context: *const c_void) -> Status {
    guard(|| {
        // SAFETY: the header's conditions.
        let (endpoint, content) = unsafe { held(event)? };
        let request = take_request(content)?;
        request.accept(endpoint.begin_connection(context)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cci_reject(event: *const EventCell) -> Status {
    guard(|| {
        // SAFETY: the header's conditions.
        let (_, content) = unsafe { held(event)? };
        take_request(content)?.reject();
        Ok(())
    })
}
