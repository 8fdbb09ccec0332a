//! Two endpoints joined by a simulated link, on simulated time, through the public API.

mod changes;
mod floods;
mod garbage;
mod handshake;
mod liveness;
mod load;
mod monitoring;
mod roaming;
mod rotation;
mod sim;
mod standby;
mod timers;
