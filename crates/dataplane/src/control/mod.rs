//! How the control thread and the lanes talk: by messages alone, so that a lane takes no lock.

mod lanes;
mod messages;
mod receiver;
mod status;

pub use lanes::Lanes;
pub(crate) use messages::{PeerUpdate, QUEUE_LEN};
pub use messages::{Report, Update};
pub(crate) use receiver::ControlReceiver;
pub use status::{PendingStatus, Status};
