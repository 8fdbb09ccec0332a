//! Sockets that share one UMEM, so that a packet can leave in the frame that it came in.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::num::NonZeroU32;
use std::ptr::NonNull;

use tightwire_engine::geometry::{self, FRAME_SIZE, RX_RING, TX_RING};
use tightwire_engine::{Pool, Pools, Threads};
use xsk_rs::config::{BindFlags, FrameSize, LibxdpFlags, QueueSize, SocketConfig, UmemConfig};
use xsk_rs::{CompQueue, FillQueue, RxQueue, Socket, TxQueue, Umem};

use super::descriptor::{descriptor, has_known_layout};
use super::{Mode, Queue, Shape};
use crate::driver::Driver;
use crate::xdp::os_error;
use crate::{Error, retry_while, sockopt};

/// In copy mode each frame on its way out is charged to the socket, at about twice its size.
const SEND_BUFFER: i32 = (TX_RING * FRAME_SIZE) as i32;
/// `XDP_MAX_TX_SKB_BUDGET`, since Linux 6.17: how many frames one system call sends in copy mode.
const SEND_BUDGET_OPTION: i32 = 9;

#[derive(Clone, Copy)]
pub(crate) struct QueuePlan<'a> {
    pub device: &'a str,
    pub driver: &'a Driver,
    pub number: u32,
    /// The frames to keep with it for receiving.
    pub fill_level: usize,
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
}

impl Group {
    /// All or nothing: a UMEM keeps its first socket's mode and queue even after that has closed.
    pub fn bind(plans: &[QueuePlan], shape: Shape, threads: Threads) -> Result<Self, BindError> {
        let senders = plans
            .iter()
            .filter(|plan| (plan.number as usize) < threads.lanes)
            .count();
        let levels = plans.iter().map(|plan| plan.fill_level);
        let frames = geometry::arena_frames(senders, levels.clone().sum(), threads);
        let fill_ring = levels.max().unwrap_or(1).next_power_of_two();
        let umem = new_umem(shape.frame_size, frames, fill_ring)
            .map_err(|error| BindError { queue: 0, error })?;
        let mut pool = pool_of(&umem, shape.frame_size, frames);
        let queues = plans.iter().enumerate().map(|(place, &plan)| {
            let rings = bind_queue(&umem, plan, shape).map_err(|os| BindError {
                queue: place,
                error: explain_bind(plan, shape.mode, &os),
            })?;
            Ok(Queue::new(rings, plan, fill_ring, &mut pool))
        });
        let queues = queues.collect::<Result<_, _>>()?;
        Ok(Self { queues, pool })
    }

    /// Gives the frames to `pools`, and returns the queues in the order of their plans.
    pub fn into_queues(mut self, pools: &mut Pools) -> Vec<Queue> {
        let arena = pools.add(self.pool);
        self.queues.iter_mut().for_each(|queue| queue.arena = arena);
        self.queues
    }
}

fn pool_of(umem: &Umem, frame_size: usize, frames: usize) -> Pool {
    let mut first = descriptor(0, 0);
    // SAFETY: address zero is the start of this UMEM, and no ring has a frame yet.
    let base = NonNull::from(unsafe { umem.data_mut(&mut first) }.contents_mut()).cast();
    // SAFETY: the UMEM is a zeroed mapping of that many frames, and its clone keeps it mapped.
    // Its sockets' rings get frames from this pool alone.
    unsafe { Pool::new(base, frame_size, frames, Box::new(umem.clone())) }
}

fn ring_size(size: usize) -> QueueSize {
    QueueSize::new(size as u32).expect("ring sizes are powers of two")
}

fn new_umem(frame_size: usize, frames: usize, fill_ring: usize) -> Result<Umem, Error> {
    if !has_known_layout() {
        return Err(Error::new(
            "this build lays out AF_XDP descriptors in an unknown way",
            "build with --locked, and without -Z randomize-layout",
        ));
    }
    let config = UmemConfig::builder()
        .frame_size(FrameSize::new(frame_size as u32).expect("AF_XDP allows this size"))
        .fill_queue_size(ring_size(fill_ring))
        .comp_queue_size(ring_size(TX_RING))
        .build()
        .expect("the headroom fits the frame");
    let count = NonZeroU32::new(frames as u32).expect("an arena has frames");
    let (umem, _) = Umem::new(config, count, false).map_err(|error| {
        let os = os_error(&error);
        let size = (frames * frame_size).div_ceil(1 << 20);
        let error = Error::system(format_args!("set up a {size} MiB frame pool"), &os);
        match os.raw_os_error() {
            Some(libc::ENOBUFS) => error.with_cure(
                "it exceeds the locked-memory limit: grant CAP_IPC_LOCK, or set LimitMEMLOCK=infinity",
            ),
            Some(libc::EPERM) => error.with_cure("run as root, or grant CAP_NET_RAW"),
            Some(libc::EAFNOSUPPORT) => error.with_cure("use a kernel with CONFIG_XDP_SOCKETS"),
            _ => error,
        }
    })?;
    Ok(umem)
}

fn bind_queue(umem: &Umem, plan: QueuePlan, shape: Shape) -> io::Result<Rings> {
    let is_zero_copy = shape.mode == Mode::ZeroCopy;
    let mut flags = BindFlags::empty();
    flags.set(BindFlags::XDP_ZEROCOPY, is_zero_copy);
    flags.set(BindFlags::XDP_COPY, !is_zero_copy);
    flags.set(BindFlags::XDP_USE_NEED_WAKEUP, shape.need_wakeup);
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

    let [options] = sockopt::get(rx.fd(), libc::SOL_XDP, libc::XDP_OPTIONS)?;
    if (options & libc::XDP_OPTIONS_ZEROCOPY != 0) != is_zero_copy {
        return Err(io::Error::other("the kernel chose the other mode"));
    }
    sockopt::set_buffers(tx.fd(), SEND_BUFFER)?;
    // Older kernels send 32, and only need more calls.
    let _ = sockopt::set(tx.fd(), libc::SOL_XDP, SEND_BUDGET_OPTION, TX_RING as u32);
    Ok(Rings {
        rx,
        fill,
        tx,
        completions,
    })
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
