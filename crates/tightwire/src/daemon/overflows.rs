//! What Linux drops on the kernel path before any of our threads sees it.

use tightwire_linux::netlink::Netlink;
use tightwire_linux::udp::Sockets;
use tightwire_linux::{Context, Error};

pub struct Overflows {
    /// Copies, for their counters alone.
    lane_sockets: Sockets,
    /// The device's count at the start: it may be older than this process.
    earlier_in_tun: u64,
}

impl Overflows {
    pub fn new(netlink: &mut Netlink, device: &str, lane_sockets: &Sockets) -> Result<Self, Error> {
        Ok(Self {
            lane_sockets: lane_sockets.try_clone().to("copy a socket")?,
            earlier_in_tun: dropped_by(netlink, device)?,
        })
    }

    /// Each with the name of its counter.
    pub fn read(
        &self,
        device: &str,
        control_sockets: &Sockets,
    ) -> Result<[(&'static str, u64); 2], Error> {
        let in_tun = dropped_by(&mut Netlink::open()?, device)?;
        let in_sockets = self.lane_sockets.overflows() + control_sockets.overflows();
        Ok([
            ("tun_queue_full", in_tun.saturating_sub(self.earlier_in_tun)),
            ("udp_queue_full", in_sockets),
        ])
    }
}

fn dropped_by(netlink: &mut Netlink, device: &str) -> Result<u64, Error> {
    let link = netlink.link_named(device);
    let link = link.to(format_args!("read the counters of {device}"))?;
    Ok(link.map_or(0, |link| link.tx_dropped))
}
