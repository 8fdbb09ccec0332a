//! Sockets that share one UMEM, so that a packet can leave in the frame that it came in.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::FdFlags;
use tightwire_dataplane::geometry::{RX_RING, TX_RING};
use tightwire_dataplane::{BATCH, Pool, Pools, Threads};
use tightwire_host::machine::memory::Preference;
use tightwire_sys::{Error, retry_while, sockopt};
use xsk_rs::config::{BindFlags, LibxdpFlags, SocketConfig};
use xsk_rs::{CompQueue, FillQueue, RxQueue, Socket, TxQueue, Umem};

use super::frames::{FramePool, Frames, Home, ring_size};
use super::{Mode, Queue, Shape};
use crate::driver::Driver;
use crate::xdp::os_error;

/// `XDP_MAX_TX_SKB_BUDGET`, since Linux 6.17: how many frames one system call sends in copy mode.
const SEND_BUDGET_OPTION: i32 = 9;

#[derive(Clone, Copy)]
pub(crate) struct QueuePlan<'a> {
    pub device: &'a str,
    pub driver: &'a Driver,
    pub number: u32,
    /// The frames to keep with it for receiving.
    pub fill_level: usize,
    pub busy_poll: bool,
}

pub(crate) struct BindError {
    /// The queue's place in the list.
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
    /// All or nothing: a UMEM keeps its first socket's mode and queue even after that has closed.
    pub fn bind(
        plans: &[QueuePlan],
        shape: Shape,
        threads: Threads,
        home: Home,
    ) -> Result<Self, BindError> {
        // For the rings too.
        let _near = home.node.and_then(Preference::for_node);
        let senders = plans
            .iter()
            .filter(|plan| (plan.number as usize) < threads.lanes)
            .count();
        let levels = plans.iter().map(|plan| plan.fill_level);
        let layout = shape.layout(senders, levels.clone().sum(), threads);
        let fill_ring = levels.max().unwrap_or(1).next_power_of_two();
        let Frames {
            umem,
            mut pool,
            found,
        } = Frames::new(layout, fill_ring, home).map_err(|error| BindError { queue: 0, error })?;
        let queues = plans.iter().enumerate().map(|(place, &plan)| {
            let rings = bind_queue(&umem, plan, shape).map_err(|os| BindError {
                queue: place,
                error: explain_bind(plan, shape.mode, &os),
            })?;
            Ok(Queue::new(rings, plan, shape, fill_ring, &mut pool))
        });
        let queues = queues.collect::<Result<_, _>>()?;
        Ok(Self {
            queues,
            pool,
            frames: found,
        })
    }

    /// Gives the frames to `pools`, and returns the queues in the order of their plans.
    pub(crate) fn into_queues(mut self, pools: &mut Pools) -> Vec<Queue> {
        let umem = pools.add(self.pool);
        self.queues.iter_mut().for_each(|queue| queue.umem = umem);
        self.queues
    }
}

fn bind_queue(umem: &Umem, plan: QueuePlan, shape: Shape) -> io::Result<Rings> {
    tightwire_sandbox::threads::watchdog::note_progress();
    let is_zero_copy = shape.mode == Mode::ZeroCopy;
    let mut flags = BindFlags::empty();
    flags.set(BindFlags::XDP_ZEROCOPY, is_zero_copy);
    flags.set(BindFlags::XDP_COPY, !is_zero_copy);
    flags.set(BindFlags::XDP_USE_NEED_WAKEUP, shape.need_wakeup);
    flags.set(BindFlags::XDP_USE_SG, shape.is_multi_buffer);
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

    // libxdp leaves this unset. A hook's daemon would then hold the queue beyond our end.
    // SAFETY: `rx` keeps the descriptor open.
    let socket = unsafe { BorrowedFd::borrow_raw(rx.fd().as_raw_fd()) };
    rustix::io::fcntl_setfd(socket, FdFlags::CLOEXEC)?;

    let [options] = sockopt::get(rx.fd(), libc::SOL_XDP, libc::XDP_OPTIONS)?;
    if (options & libc::XDP_OPTIONS_ZEROCOPY != 0) != is_zero_copy {
        return Err(io::Error::other("the kernel chose the other mode"));
    }
    // In copy mode each frame on its way out is charged to the socket, at about twice its size.
    sockopt::set_buffers(tx.fd(), (TX_RING * shape.frame_size) as i32)?;
    // Older kernels send 32, and only need more calls.
    let _ = sockopt::set(tx.fd(), libc::SOL_XDP, SEND_BUDGET_OPTION, TX_RING as u32);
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

/// Preferred polling keeps the softirq away, but in zero-copy mode it also wakes no driver to send.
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
