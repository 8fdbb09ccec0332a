//! Sources and sinks. Both ends of a conversation live in this process, so each payload is compared
//! with what was sent, and a sender can wait for its receiver without any packet going back.

mod flood;
mod frame;
mod multicast;
mod packet;
mod pattern;
mod pipe;
mod sender;
mod stream;
mod tap;
mod tcp;
mod train;

pub use flood::Flood;
pub use frame::UdpFrame;
pub use multicast::multicast;
pub use packet::IpPacket;
pub use pattern::pattern;
pub use pipe::Pipe;
pub use sender::Sender;
pub use stream::{Stream, Tally};
pub use tap::Tap;
pub use tcp::{connect, transfer};
pub use train::send_train;
