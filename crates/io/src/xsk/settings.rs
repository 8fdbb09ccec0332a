//! Chooses a UMEM's frame size, flags and frame count from its NICs' drivers and MTUs.

use tightwire_dataplane::geometry::{
    self, FILL_RING, FRAME_SIZE, JUMBO_FRAME_SIZE, LARGE_FRAME_SIZE, MAX_FRAME_LEN,
    MAX_JUMBO_FRAME_LEN, RX_RING, longest_in,
};
use tightwire_dataplane::{BATCH, Threads};
use tightwire_host::driver::Driver;
use tightwire_packet::ethernet;

use super::Mode;

/// The frame size that a port's longest packet needs after encryption.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FrameClass {
    Small,
    Large,
    /// Multi-buffer sockets, and jumbo frames.
    Jumbo,
}

impl FrameClass {
    pub(crate) fn for_mtu(mtu: u32) -> Self {
        match mtu as usize + ethernet::MAX_LEN {
            ..=MAX_FRAME_LEN => Self::Small,
            len if len <= longest_in(LARGE_FRAME_SIZE) => Self::Large,
            _ => Self::Jumbo,
        }
    }
}

/// Only NICs of one class share a UMEM. Its sockets all have one mode, and are either all
/// multi-buffer or not, and a driver may lack multi-buffer support.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct UmemClass {
    pub mode: Mode,
    pub is_jumbo: bool,
}

impl UmemClass {
    pub fn of(mode: Mode, mtu: u32) -> Self {
        let is_jumbo = FrameClass::for_mtu(mtu) == FrameClass::Jumbo;
        Self { mode, is_jumbo }
    }
}

/// The settings that all sockets of one UMEM share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct UmemSettings {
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

impl UmemSettings {
    /// Returns settings that suit all these drivers, each of which is given with its NIC's MTU.
    pub fn common<'a>(mode: Mode, ports: impl Iterator<Item = (&'a Driver, u32)>) -> Self {
        let mut settings = Self {
            mode,
            frame_size: FRAME_SIZE,
            need_wakeup: true,
            is_multi_buffer: false,
        };
        // In copy mode the driver has its own buffers, so its limits on our frames do not apply.
        let is_zero_copy = mode == Mode::ZeroCopy;
        for (driver, mtu) in ports {
            let room = FrameClass::for_mtu(mtu);
            if room != FrameClass::Small || is_zero_copy && driver.needs_large_frames() {
                settings.frame_size = LARGE_FRAME_SIZE;
            }
            settings.is_multi_buffer |= room == FrameClass::Jumbo;
            settings.need_wakeup &= !(is_zero_copy && driver.stalls_under_need_wakeup());
        }
        settings
    }

    /// The longest Ethernet frame for the fast path.
    pub(crate) fn longest_frame(self) -> usize {
        match self.is_multi_buffer {
            true => MAX_JUMBO_FRAME_LEN,
            false => longest_in(self.frame_size),
        }
    }

    /// Sizes a UMEM whose fill rings hold `receiving` frames, and on which `senders` queues send.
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

/// The number of frames to keep available for a queue whose NIC ring holds `nic_ring`. The NIC ring
/// then stays filled even while our receive ring is full and the lane's last batches are in use.
pub(crate) fn fill_level(nic_ring: usize) -> usize {
    (nic_ring + RX_RING + 2 * BATCH).max(FILL_RING)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_umem_has_the_settings_of_its_most_demanding_port() {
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
            let settings = |mode| {
                let settings =
                    UmemSettings::common(mode, drivers.iter().zip(ports.iter().map(|it| it.1)));
                (settings.frame_size, settings.need_wakeup)
            };
            assert_eq!(settings(Mode::ZeroCopy), expected, "{ports:?}");
            let size = if ports[0].1 > 1743 { 4096 } else { 2048 };
            assert_eq!(settings(Mode::Copy), (size, true), "{ports:?}");
        }
    }

    #[test]
    fn every_mtu_has_room_and_only_a_jumbo_one_costs_jumbo_frames() {
        let driver = Driver::named("veth");
        for mtu in 68..=11_983 {
            let settings = UmemSettings::common(Mode::Copy, [(&driver, mtu)].into_iter());
            assert!(mtu as usize + ethernet::MAX_LEN <= settings.longest_frame());
            assert_eq!(settings.is_multi_buffer, mtu > 3791);
            assert_eq!(settings.layout(1, 0, Threads::SINGLE).jumbo > 0, mtu > 3791);
        }
    }
}
