//! The frame size, flags and frame count that a port's driver calls for.

use tightwire_engine::BATCH;
use tightwire_engine::geometry::{FILL_RING, FRAME_SIZE, RX_RING, XDP_HEADROOM};

use super::Mode;
use crate::driver::Driver;

/// The most that AF_XDP allows. It holds any MTU at which a driver takes our program.
const LARGE_FRAME_SIZE: usize = 4096;
/// What the kernel adds to the MTU: Ethernet's header, two VLAN tags and the check sequence.
const FRAMING: usize = 26;

/// What the sockets of one UMEM have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub mode: Mode,
    pub frame_size: usize,
    pub need_wakeup: bool,
}

impl Shape {
    /// One that suits all these ports, each given with its MTU.
    pub fn common<'a>(mode: Mode, ports: impl Iterator<Item = (&'a Driver, u32)>) -> Self {
        let mut shape = Self {
            mode,
            frame_size: FRAME_SIZE,
            need_wakeup: true,
        };
        // In copy mode the driver has its own buffers, and only what the program takes comes here.
        for (driver, mtu) in ports.filter(|_| mode == Mode::ZeroCopy) {
            if driver.rounds_frames_down() || !shape.holds(mtu) {
                shape.frame_size = LARGE_FRAME_SIZE;
            }
            shape.need_wakeup &= !driver.stalls_under_need_wakeup();
        }
        shape
    }

    /// Whether a port with this MTU can receive every frame.
    pub fn holds(self, mtu: u32) -> bool {
        self.mode == Mode::Copy || XDP_HEADROOM + FRAMING + mtu as usize <= self.frame_size
    }
}

/// The frames to keep with a queue whose driver takes `nic_ring` for itself. It then has them all
/// even while our receive ring is full, and the lane has yet to replace its last batches.
pub(crate) fn fill_level(nic_ring: usize) -> usize {
    (nic_ring + RX_RING + 2 * BATCH).max(FILL_RING)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_has_the_shape_of_its_most_demanding_port() {
        let cases: [(&[(&str, u32)], _); 7] = [
            (&[("mlx5_core", 1500), ("virtio_net", 1766)], (2048, true)),
            (&[("mlx5_core", 1767), ("virtio_net", 1500)], (4096, true)),
            (&[("ice", 1500)], (2048, false)),
            (&[("i40e", 1500), ("mlx5_core", 1500)], (2048, false)),
            (&[("ixgbe", 1500)], (4096, false)),
            (&[("igb", 576)], (4096, false)),
            (&[("igc", 1500)], (4096, true)),
        ];
        for (ports, expected) in cases {
            let drivers: Vec<_> = ports.iter().map(|(name, _)| Driver::named(name)).collect();
            let shape = |mode| {
                let shape = Shape::common(mode, drivers.iter().zip(ports.iter().map(|it| it.1)));
                (shape.frame_size, shape.need_wakeup)
            };
            assert_eq!(shape(Mode::ZeroCopy), expected, "{ports:?}");
            assert_eq!(shape(Mode::Copy), (2048, true), "{ports:?}");
        }
    }
}
