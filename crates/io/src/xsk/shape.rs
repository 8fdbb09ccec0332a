//! The frame size, flags and frame count that a port's driver calls for.

use tightwire_dataplane::geometry::{
    self, FILL_RING, FRAME_SIZE, JUMBO_FRAME_SIZE, LARGE_FRAME_SIZE, MAX_FRAME_LEN,
    MAX_JUMBO_FRAME_LEN, RX_RING, longest_in,
};
use tightwire_dataplane::{BATCH, Threads};
use tightwire_packet::ethernet;

use super::Mode;
use crate::driver::Driver;

/// What it takes to seal the longest packet of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Room {
    Small,
    Large,
    /// Multi-buffer sockets, and jumbo frames.
    Jumbo,
}

impl Room {
    pub(crate) fn for_mtu(mtu: u32) -> Self {
        match mtu as usize + ethernet::MAX_LEN {
            ..=MAX_FRAME_LEN => Self::Small,
            len if len <= longest_in(LARGE_FRAME_SIZE) => Self::Large,
            _ => Self::Jumbo,
        }
    }
}

/// Only ports of one class share frames. A UMEM's sockets all have one mode, and are all
/// multi-buffer or none, which a driver may not be able to follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Class {
    pub mode: Mode,
    pub is_jumbo: bool,
}

impl Class {
    pub fn of(mode: Mode, mtu: u32) -> Self {
        let is_jumbo = Room::for_mtu(mtu) == Room::Jumbo;
        Self { mode, is_jumbo }
    }
}

/// What the sockets of one UMEM have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub mode: Mode,
    pub frame_size: usize,
    pub need_wakeup: bool,
    pub is_multi_buffer: bool,
}

/// The frames of one UMEM.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub size: usize,
    pub count: usize,
    pub jumbo: usize,
}

impl Shape {
    /// One that suits all these ports, each given with its MTU.
    pub fn common<'a>(mode: Mode, ports: impl Iterator<Item = (&'a Driver, u32)>) -> Self {
        let mut shape = Self {
            mode,
            frame_size: FRAME_SIZE,
            need_wakeup: true,
            is_multi_buffer: false,
        };
        // In copy mode the driver has its own buffers, and only what the program takes comes here.
        let is_zero_copy = mode == Mode::ZeroCopy;
        for (driver, mtu) in ports {
            let room = Room::for_mtu(mtu);
            if room != Room::Small || is_zero_copy && driver.needs_large_frames() {
                shape.frame_size = LARGE_FRAME_SIZE;
            }
            shape.is_multi_buffer |= room == Room::Jumbo;
            shape.need_wakeup &= !(is_zero_copy && driver.stalls_under_need_wakeup());
        }
        shape
    }

    /// The longest Ethernet frame for the fast path.
    pub(crate) fn longest_frame(self) -> usize {
        match self.is_multi_buffer {
            true => MAX_JUMBO_FRAME_LEN,
            false => longest_in(self.frame_size),
        }
    }

    /// For a group whose fill rings take `receiving` frames, and in which `senders` queues send.
    pub fn layout(self, senders: usize, receiving: usize, threads: Threads) -> Layout {
        Layout {
            size: self.frame_size,
            count: geometry::umem_frames(senders, receiving, threads),
            jumbo: usize::from(self.is_multi_buffer) * geometry::jumbo_frames(senders, threads),
        }
    }
}

impl Layout {
    pub fn bytes(self) -> usize {
        self.size * self.count + JUMBO_FRAME_SIZE * self.jumbo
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
        let cases: [(&[(&str, u32)], _); 8] = [
            (&[("mlx5_core", 1500), ("virtio_net", 1743)], (2048, true)),
            (&[("mlx5_core", 1744), ("virtio_net", 1500)], (4096, true)),
            (&[("ice", 1500)], (2048, false)),
            (&[("i40e", 1500), ("mlx5_core", 1500)], (2048, false)),
            (&[("ixgbe", 1500)], (4096, false)),
            (&[("igb", 576)], (4096, false)),
            (&[("igc", 1500)], (4096, true)),
            (&[("ena", 1500)], (4096, true)),
        ];
        for (ports, expected) in cases {
            let drivers: Vec<_> = ports.iter().map(|(name, _)| Driver::named(name)).collect();
            let shape = |mode| {
                let shape = Shape::common(mode, drivers.iter().zip(ports.iter().map(|it| it.1)));
                (shape.frame_size, shape.need_wakeup)
            };
            assert_eq!(shape(Mode::ZeroCopy), expected, "{ports:?}");
            let size = if ports[0].1 > 1743 { 4096 } else { 2048 };
            assert_eq!(shape(Mode::Copy), (size, true), "{ports:?}");
        }
    }

    #[test]
    fn every_mtu_has_room_and_only_a_jumbo_one_costs_jumbo_frames() {
        let driver = Driver::named("veth");
        for mtu in 68..=11_983 {
            let shape = Shape::common(Mode::Copy, [(&driver, mtu)].into_iter());
            assert!(mtu as usize + ethernet::MAX_LEN <= shape.longest_frame());
            assert_eq!(shape.is_multi_buffer, mtu > 3791);
            assert_eq!(shape.layout(1, 0, Threads::SINGLE).jumbo > 0, mtu > 3791);
        }
    }
}
