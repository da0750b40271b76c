//! Queueing and sending what we owe the peer: the data of its reads, grants, refusals and other frames.

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::state::{Responder, needed_ranges, parse_list};
use crate::error::RmaFault;
use crate::link::Header;
use crate::memory::{Direction, Span};
use crate::protocol::receive::{OwedResponse, ReadRequest, Receiver, Response};
use crate::protocol::rma::handle::RawHandle;
use crate::protocol::rma::regions::Regions;
use crate::protocol::send::{FrameWriter, Step};
use crate::protocol::state::EndpointState;
use crate::protocol::wire::{self, BadFrame, FRAME_COST, Granted, RangeList, cost, flag, kind};

/// How far one attempt got with a response.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Served {
    Nothing,
    Part,
    All,
}

impl Served {
    fn all_if(is_sent: bool) -> Self {
        if is_sent { Self::All } else { Self::Nothing }
    }
}

impl Responder {
    /// Takes a `WRITE`, `READ` or `RESOLVE` frame.
    pub(crate) fn on_request(
        &mut self,
        state: &mut EndpointState,
        receiver: &mut Receiver,
        header: Header,
        body: Span<'_>,
    ) -> Result<(), BadFrame> {
        let (response, cost) = match header.kind() {
            kind::WRITE => return self.on_write(state, receiver, header.flags(), body),
            kind::READ => {
                let (RangeList { handle, op, least_len }, ranges) = parse_list(body)?;
                let (least_len, is_last) = (least_len.get(), header.flags() & flag::LAST != 0);
                (
                    Response::Read(ReadRequest { handle, op, ranges, least_len, is_last, has_begun: false }),
                    cost(body.len()),
                )
            }
            _ => (Response::Grant(wire::parse(body)?.0), FRAME_COST),
        };
        receiver.owe(response);
        receiver.advance(state, self.peer.connection.token(), cost)
    }

    /// Does the next piece of the oldest response.
    pub(crate) fn advance_response(&mut self, state: &mut EndpointState, out: &mut FrameWriter<'_>) -> Step {
        // The response is off the queue while its last frame goes, so that the frame acks the request.
        let Some(OwedResponse { position, mut response }) = out.receiver.take_response() else { return Step::Stalled };
        let regions = &mut state.regions;
        let outcome = match &mut response {
            Response::Handshake(header, body) => {
                Ok(Served::all_if(out.link.send(out.channel, *header, &[body[..].into()])))
            }
            Response::Frame(kind, body) => Ok(Served::all_if(out.write_unsequenced(*kind, 0, body))),
            Response::Refusal { op, fault } => {
                let code = wire::encode(&wire::FAULTS, Some(*fault));
                Ok(Served::all_if(out.write_unsequenced(kind::ANSWER, code, op.as_bytes())))
            }
            Response::Grant(handle) => Ok(Served::all_if(self.send_grant(regions, out, handle))),
            Response::GpuWrite { op, is_last } => self.finish_gpu_write(out, *is_last).map_err(|fault| (*op, fault)),
            Response::Read(_) if !out.has_quota() => Ok(Served::Nothing),
            Response::Read(read) => self.serve_read(regions, out, position, read).map_err(|fault| (read.op, fault)),
        };
        let served = outcome.unwrap_or_else(|(op, fault)| {
            response = self.refuse(op, fault);
            Served::Part
        });
        if served == Served::All {
            out.receiver.note_response_sent();
        } else {
            out.receiver.put_response_back(OwedResponse { position, response });
        }
        if served == Served::Nothing { Step::Stalled } else { Step::Advanced }
    }

    fn finish_gpu_write(&mut self, out: &mut FrameWriter<'_>, is_last: bool) -> Result<Served, RmaFault> {
        match self.staging.take_write_outcome() {
            None => Ok(Served::Nothing),
            Some(false) => Err(RmaFault::GpuCopy),
            Some(true) => {
                self.count_served_if(is_last);
                out.receiver.owe_ack_frame(0);
                Ok(Served::All)
            }
        }
    }

    fn send_grant(&mut self, regions: &mut Regions, out: &mut FrameWriter<'_>, handle: &RawHandle) -> bool {
        let mut granted = Granted { handle: *handle, words: [U64::ZERO; 4], access: 0 };
        let mut flags = 0;
        if let Some(view) = regions.view(handle, self.peer) {
            flags = flag::KNOWN;
            granted.access = wire::encode(&wire::ACCESSES, view.access());
            // A window gets no grant: a peer that copies by itself could be frozen in mid-copy, and finish after a revocation.
            if let Some(grant) = view.whole().and_then(|memory| out.link.grant(out.channel, memory)) {
                granted.words = grant.words.map(U64::new);
                flags |= flag::HAS_WORDS;
            }
            regions.add_grantee(handle, self.peer.connection);
        }
        out.write_unsequenced(kind::GRANT, flags, granted.as_bytes())
    }

    /// Sends the next frame of a read that came at `position`.
    fn serve_read(
        &mut self,
        regions: &Regions,
        out: &mut FrameWriter<'_>,
        position: u32,
        read: &mut ReadRequest,
    ) -> Result<Served, RmaFault> {
        let view = regions.check(&read.handle, self.peer, Direction::Read)?;
        if !read.has_begun {
            view.check_ranges(needed_ranges(&read.ranges, read.least_len))?;
        }
        if view.memory.gpu().is_some() {
            self.prefetch_reads(regions, out.receiver, read);
        }
        // The initiator takes a frame's ack before its bytes, so these frames must not ack the request. A placeholder in the
        // queue holds the ack back, and one more frame brings it.
        let head = out.receiver.response_numbers().start;
        let limit = out.frame_limit(view.memory, view.locate(read.ranges.iter()), read.ranges.left());
        out.receiver.put_response_back(OwedResponse { position, response: Response::Frame(0, Vec::new()) });
        let sent = match read.has_begun {
            false => Ok(out.write_unsequenced(kind::ANSWER, 0, read.op.as_bytes()).then_some(0)),
            true => {
                self.staging.send((head, view, &read.ranges), limit, |body, _| out.write_data(kind::READ_DATA, body, 0))
            }
        };
        out.receiver.take_response();
        let Some(len) = sent? else { return Ok(Served::Nothing) };
        read.ranges.advance(len);
        read.has_begun = true;
        self.peer_took_data = true;
        if read.ranges.left() != 0 {
            return Ok(Served::Part);
        }
        out.receiver.owe_ack_frame(0);
        self.count_served_if(read.is_last);
        Ok(Served::All)
    }

    /// Starts to copy the bytes of `read`, which is off the queue of responses, out of a GPU, and those of the reads right
    /// behind it.
    fn prefetch_reads(&mut self, regions: &Regions, receiver: &Receiver, read: &ReadRequest) {
        let head = receiver.response_numbers().start;
        self.staging.prefetch(head, |number| {
            let read = match (number - head).checked_sub(1).map(|index| receiver.response(index as usize)) {
                None => read,
                Some(Some(Response::Read(later))) => later,
                Some(_) => return None,
            };
            let view = regions.check(&read.handle, self.peer, Direction::Read).ok()?;
            Some((view.check_ranges(read.ranges.iter()).ok()?, &read.ranges))
        });
    }
}
