//! The peer's frames, our acks of them, and the flow control that bounds the memory they take.
//!
//! A link reports into `sink`, which delivers a short message at once and passes any other frame to `dispatch`. `credit`
//! decides how far the peer may send, and `admission` which long messages get the endpoint's `budget`.

mod acks;
mod admission;
mod budget;
mod credit;
mod deliver;
mod dispatch;
mod landing;
mod long_message;
mod posted_buffer;
mod receiver;
mod response;
mod sink;

pub(super) use budget::ReceiveBudget;
pub(super) use receiver::Receiver;
pub(super) use response::{OwedResponse, ReadRequest, Response};
