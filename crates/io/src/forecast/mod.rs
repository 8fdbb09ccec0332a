//! What the ports would get, as far as that shows without attaching or binding.
//!
//! [`FastPath::forecast`](crate::FastPath::forecast) makes it. None of this needs privileges.

mod nic;

pub use crate::xsk::MtuLimit;
pub use nic::{Hindrance, NicForecast};
use tightwire_host::ethtool;

pub struct Forecast {
    /// In the order of their names.
    pub ports: Vec<PortForecast>,
    /// For each group of queues.
    pub frames: Vec<Frames>,
}

pub struct PortForecast {
    pub name: String,
    /// Why a device that it stands for takes the kernel path, whatever its NICs can do.
    pub refusal: Option<String>,
    /// Those that it stands for, and that routes may lead through.
    pub devices: Vec<u32>,
    pub nics: Vec<NicForecast>,
}

/// The locked memory that a group of queues would take.
pub struct Frames {
    pub node: Option<usize>,
    pub bytes: usize,
}

/// Empty if the device does not say.
pub fn driver_name(device: &str) -> String {
    ethtool::driver(device).unwrap_or_default().0
}
