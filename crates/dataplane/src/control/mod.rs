//! The messages between the control thread and the lanes. Tables arrive as immutable values, so a
//! lane reads them without a lock.

mod handover;
mod lanes;
mod messages;
mod receiver;
mod status;

pub use handover::PendingTransports;
pub(crate) use handover::Transports;
pub use lanes::Lanes;
pub(crate) use messages::{PeerUpdate, QUEUE_LEN};
pub use messages::{Report, Update};
pub(crate) use receiver::ControlReceiver;
pub use status::{PendingStatus, Status};
