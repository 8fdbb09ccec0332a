//! A tunnel's TUN device and UDP sockets, and what Linux drops there before our threads see it.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use tightwire_host::Tun;
use tightwire_host::netlink::Netlink;
use tightwire_io::KernelPath;
use tightwire_io::udp::{Listener, Sockets};
use tightwire_sys::{Context, Error};

pub struct Descriptors {
    pub control: Sockets,
    pub lanes: Arc<KernelPath>,
    /// The device's count at the start: it may be older than this process.
    earlier_in_tun: u64,
    in_earlier_sockets: u64,
    keeps_source: bool,
}

impl Descriptors {
    pub fn new(device: &str, tun: Tun, listener: Listener) -> Result<Self, Error> {
        let (tun, udp) = (Arc::new(tun), listener.lane);
        Ok(Self {
            control: listener.control,
            lanes: Arc::new(KernelPath { tun, udp }),
            earlier_in_tun: dropped_by(device)?,
            in_earlier_sockets: 0,
            keeps_source: false,
        })
    }

    pub fn replace_sockets(&mut self, listener: Listener) {
        self.in_earlier_sockets = self.dropped_by_sockets();
        let (tun, udp) = (Arc::clone(&self.lanes.tun), listener.lane);
        (self.control, self.lanes) = (listener.control, Arc::new(KernelPath { tun, udp }));
        let keeps_source = std::mem::take(&mut self.keeps_source);
        self.keep_source(keeps_source);
    }

    /// Lets the sockets send from an address that has just gone. A packet from another would make
    /// the peer roam to a machine that is about to stand by.
    pub fn keep_source(&mut self, is_on: bool) {
        if std::mem::replace(&mut self.keeps_source, is_on) != is_on {
            let mut sockets = self.control.iter().chain(self.lanes.udp.iter());
            // Linux has one flag for both families.
            if let Err(error) = sockets.try_for_each(|it| it.set_ip_transparent_v4(is_on)) {
                tracing::warn!("cannot tie the sockets to the source address: {error}");
            }
        }
    }

    pub fn of_control_thread(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        (self.control.iter().map(AsFd::as_fd)).chain([self.control.strays().as_fd()])
    }

    pub fn set_mark(&self, mark: Option<u32>) -> Result<(), Error> {
        let marked = self
            .control
            .set_mark(mark)
            .and(self.lanes.udp.set_mark(mark));
        marked.to("set the fwmark")
    }

    /// Each with the name of its counter.
    pub fn overflows(&self, device: &str) -> Result<[(&'static str, u64); 2], Error> {
        Ok([
            (
                "tun_queue_full",
                dropped_by(device)?.saturating_sub(self.earlier_in_tun),
            ),
            ("udp_queue_full", self.dropped_by_sockets()),
        ])
    }

    fn dropped_by_sockets(&self) -> u64 {
        self.in_earlier_sockets + self.lanes.udp.overflows() + self.control.overflows()
    }
}

fn dropped_by(device: &str) -> Result<u64, Error> {
    let link = Netlink::open()?.link_named(device);
    let link = link.to(format_args!("read the counters of {device}"))?;
    Ok(link.map_or(0, |link| link.tx_dropped))
}
