//! Binds a group of sockets to one UMEM, so that a packet can leave in the frame that it came in.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::FdFlags;
use tightwire_dataplane::geometry::{RX_RING, TX_RING};
use tightwire_dataplane::{BATCH, Pool, Pools, Threads};
use tightwire_host::driver::Driver;
use tightwire_host::topology::memory::Preference;
use tightwire_sys::{Error, retry_while, sockopt};
use xsk_rs::config::{BindFlags, LibxdpFlags, SocketConfig};
use xsk_rs::{CompQueue, FillQueue, RxQueue, Socket, TxQueue, Umem};

use super::umem::{FramePool, Placement, UmemMemory, ring_size};
use super::{Mode, Queue, UmemSettings};
use crate::xdp::os_error;

/// Sets how many frames one system call sends in copy mode. Linux has this option since 6.17.
const XDP_MAX_TX_SKB_BUDGET: i32 = 9;

#[derive(Clone, Copy)]
pub(crate) struct QueuePlan<'a> {
    pub device: &'a str,
    pub driver: &'a Driver,
    pub number: u32,
    /// The number of frames to keep available for receiving on this queue.
    pub fill_level: usize,
    pub busy_poll: bool,
}

pub(crate) struct BindError {
    /// The index of the failed queue among the plans.
    pub queue: usize,
    pub error: Error,
}

pub(super) struct Rings {
    pub rx: RxQueue,
    pub fill: FillQueue,
    pub tx: TxQueue,
    pub completions: CompQueue,
}

pub(crate) struct Group {
    queues: Vec<Queue>,
    pool: Pool,
    pub frames: FramePool,
}

impl Group {
    /// Binds all queues or none, since a UMEM keeps its first socket's mode and queue for ever.
    pub fn bind(
        plans: &[QueuePlan],
        settings: UmemSettings,
        threads: Threads,
        placement: Placement,
    ) -> Result<Self, BindError> {
        // The NUMA preference covers the rings too.
        let _near = placement.node.and_then(Preference::for_node);
        let sends = |plan: &&QueuePlan| (plan.number as usize) < threads.lanes;
        let senders = plans.iter().filter(sends).count();
        let levels = plans.iter().map(|plan| plan.fill_level);
        let layout = settings.layout(senders, levels.clone().sum(), threads);
        let fill_ring = levels.max().unwrap_or(1).next_power_of_two();
        let UmemMemory {
            umem,
            mut pool,
            info,
        } = UmemMemory::new(layout, fill_ring, placement)
            .map_err(|error| BindError { queue: 0, error })?;
        let queues = plans.iter().enumerate().map(|(index, &plan)| {
            let rings = bind_queue(&umem, plan, settings).map_err(|os| BindError {
                queue: index,
                error: explain_bind(plan, settings.mode, &os),
            })?;
            Ok(Queue::new(rings, plan, settings, fill_ring, &mut pool))
        });
        let queues = queues.collect::<Result<_, _>>()?;
        Ok(Self {
            queues,
            pool,
            frames: info,
        })
    }

    /// Gives the frames to `pools`, and returns the queues in the order of their plans.
    pub(crate) fn into_queues(mut self, pools: &mut Pools) -> Vec<Queue> {
        let umem = pools.add(self.pool);
        self.queues.iter_mut().for_each(|queue| queue.umem = umem);
        self.queues
    }
}

fn bind_queue(umem: &Umem, plan: QueuePlan, settings: UmemSettings) -> io::Result<Rings> {
    tightwire_sandbox::threads::watchdog::note_progress();
    let is_zero_copy = settings.mode == Mode::ZeroCopy;
    let mut flags = BindFlags::empty();
    flags.set(BindFlags::XDP_ZEROCOPY, is_zero_copy);
    flags.set(BindFlags::XDP_COPY, !is_zero_copy);
    flags.set(BindFlags::XDP_USE_NEED_WAKEUP, settings.need_wakeup);
    flags.set(BindFlags::XDP_USE_SG, settings.is_multi_buffer);
    let config = SocketConfig::builder()
        .rx_queue_size(ring_size(RX_RING))
        .tx_queue_size(ring_size(TX_RING))
        .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
        .bind_flags(flags)
        .build();
    let device = plan.device.parse().map_err(io::Error::other)?;
    let (tx, rx, rings) = retry_while(ErrorKind::ResourceBusy, || {
        // SAFETY: libxdp loads no program, so it has none to detach twice.
        unsafe { Socket::new(config, umem, &device, plan.number) }.map_err(|error| os_error(&error))
    })?;
    let (fill, completions) = rings.ok_or(ErrorKind::ResourceBusy)?;

    // libxdp does not set `FD_CLOEXEC`, so a daemon that a hook starts would keep the queue bound.
    // SAFETY: `rx` keeps the descriptor open.
    let socket = unsafe { BorrowedFd::borrow_raw(rx.fd().as_raw_fd()) };
    rustix::io::fcntl_setfd(socket, FdFlags::CLOEXEC)?;

    let [options] = sockopt::get(rx.fd(), libc::SOL_XDP, libc::XDP_OPTIONS)?;
    if (options & libc::XDP_OPTIONS_ZEROCOPY != 0) != is_zero_copy {
        return Err(io::Error::other("the kernel chose the other mode"));
    }
    // In copy mode Linux charges each outgoing frame to the socket, at about twice its size.
    sockopt::set_buffers(tx.fd(), (TX_RING * settings.frame_size) as i32)?;
    // Older kernels send 32 frames for each call, and so only need more calls.
    let _ = sockopt::set(
        tx.fd(),
        libc::SOL_XDP,
        XDP_MAX_TX_SKB_BUDGET,
        TX_RING as u32,
    );
    if plan.busy_poll
        && let Err(os) =
            allow_busy_polling(&rx, !is_zero_copy || plan.driver.sends_while_receiving())
        && plan.number == 0
    {
        tracing::warn!(
            "cannot busy-poll {}, so its driver stays with the softirq: {os}",
            plan.device.escape_debug()
        );
    }
    Ok(Rings {
        rx,
        fill,
        tx,
        completions,
    })
}

/// `SO_PREFER_BUSY_POLL` keeps the softirq away, but a zero-copy send then wakes no driver.
fn allow_busy_polling(rx: &RxQueue, is_preferred: bool) -> io::Result<()> {
    let options = [
        (libc::SO_PREFER_BUSY_POLL, is_preferred.into()),
        // Microseconds, but a call that does not block polls once, whatever their number.
        (libc::SO_BUSY_POLL, 1),
        (libc::SO_BUSY_POLL_BUDGET, BATCH as i32),
    ];
    (options.into_iter())
        .try_for_each(|(name, value)| sockopt::set(rx.fd(), libc::SOL_SOCKET, name, value))
}

fn explain_bind(plan: QueuePlan, mode: Mode, os: &io::Error) -> Error {
    let action = format_args!("bind queue {} in {mode} mode", plan.number);
    let error = Error::system(action, os);
    let cure = match (os.raw_os_error(), mode) {
        (Some(libc::EBUSY), _) => Some("stop the AF_XDP program that `ss --xdp` shows"),
        (Some(libc::EINVAL), Mode::ZeroCopy) => plan.driver.zero_copy_cure(),
        (Some(libc::EOPNOTSUPP), Mode::ZeroCopy) => {
            return Error::without_cure(plan.driver.no_zero_copy());
        }
        _ => None,
    };
    cure.into_iter().fold(error, Error::with_cure)
}
