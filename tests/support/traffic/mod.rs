//! The testbed's UDP and TCP traffic, with raw frames, floods and packet capture.

mod flood;
mod frame;
mod gso;
mod multicast;
mod packet;
mod sender;
mod tap;

pub use flood::Flood;
pub use frame::{UDP_HEADER, UdpFrame, array, octets, sum};
pub use gso::send_gso;
pub use multicast::multicast;
pub use packet::IpPacket;
pub use sender::Sender;
pub use tap::Tap;
pub use tightwire_testbed::traffic::*;
