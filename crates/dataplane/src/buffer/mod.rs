//! Packet buffers: frames, the UMEMs that they lie in, and each lane's pools of free frames.

mod frame;
pub mod geometry;
mod pool;
mod prefetch;
mod umem;

pub use frame::{Frame, UmemId};
pub use pool::{FrameCounts, Pool, Pools};
pub(crate) use prefetch::{CACHE_LINE, prefetch, prefetch_lookups};
