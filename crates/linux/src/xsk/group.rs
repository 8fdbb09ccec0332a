//! Sockets that share one UMEM, so that a packet can leave in the frame that it came in.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::num::NonZeroU32;
use std::ptr::NonNull;

use tightwire_engine::geometry::{self, FILL_RING, FRAME_SIZE, RX_RING, TX_RING};
use tightwire_engine::{ArenaId, Pools};
use xsk_rs::config::{BindFlags, FrameSize, LibxdpFlags, QueueSize, SocketConfig, UmemConfig};
use xsk_rs::{CompQueue, FillQueue, RxQueue, Socket, TxQueue, Umem};

use super::descriptor::{descriptor, has_known_layout};
use super::{Mode, Queue};
use crate::xdp::os_error;
use crate::{Error, retry_while, sockopt};

/// In copy mode each frame on its way out is charged to the socket, at about twice its size.
const SEND_BUFFER: i32 = (TX_RING * FRAME_SIZE) as i32;
/// `XDP_MAX_TX_SKB_BUDGET`, since Linux 6.17: how many frames one system call sends in copy mode.
const SEND_BUDGET_OPTION: i32 = 9;

#[derive(Clone, Copy)]
pub(crate) struct QueueName<'a> {
    pub device: &'a str,
    pub number: u32,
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
    sockets: Vec<Rings>,
    umem: Umem,
    frames: usize,
}

impl Group {
    /// All or nothing: a UMEM keeps its first socket's mode and queue even after that has closed.
    pub fn bind(queues: &[QueueName], mode: Mode, workers: usize) -> Result<Self, BindError> {
        let senders = queues.iter().filter(|queue| queue.number == 0).count();
        let frames = geometry::arena_frames(senders, queues.len(), workers);
        let umem = new_umem(frames).map_err(|error| BindError { queue: 0, error })?;
        let sockets = queues.iter().enumerate().map(|(place, &name)| {
            bind_queue(&umem, name, mode).map_err(|os| BindError {
                queue: place,
                error: explain_bind(name, mode, &os),
            })
        });
        Ok(Self {
            sockets: sockets.collect::<Result<_, _>>()?,
            umem,
            frames,
        })
    }

    /// Gives the frames to `pools`, and returns the queues in the order of their names.
    pub fn into_queues(self, pools: &mut Pools) -> Vec<Queue> {
        let arena = self.add_to(pools);
        let queue = |rings| Queue::new(rings, arena);
        self.sockets.into_iter().map(queue).collect()
    }

    fn add_to(&self, pools: &mut Pools) -> ArenaId {
        let mut first = descriptor(0, 0);
        // SAFETY: address zero is the start of this UMEM, and no ring has a frame yet.
        let base = NonNull::from(unsafe { self.umem.data_mut(&mut first) }.contents_mut()).cast();
        // SAFETY: the UMEM is a zeroed mapping of that many frames, and its clone keeps it mapped.
        // Its sockets' rings get frames from this pool alone.
        unsafe { pools.add(base, FRAME_SIZE, self.frames, Box::new(self.umem.clone())) }
    }
}

fn ring_size(size: usize) -> QueueSize {
    QueueSize::new(size as u32).expect("ring sizes are powers of two")
}

fn new_umem(frames: usize) -> Result<Umem, Error> {
    if !has_known_layout() {
        return Err(Error::new(
            "this build lays out AF_XDP descriptors in an unknown way",
            "build with --locked, and without -Z randomize-layout",
        ));
    }
    let config = UmemConfig::builder()
        .frame_size(FrameSize::new(FRAME_SIZE as u32).expect("AF_XDP allows this size"))
        .fill_queue_size(ring_size(FILL_RING))
        .comp_queue_size(ring_size(TX_RING))
        .build()
        .expect("the headroom fits the frame");
    let count = NonZeroU32::new(frames as u32).expect("an arena has frames");
    let (umem, _) = Umem::new(config, count, false).map_err(|error| {
        let os = os_error(&error);
        let size = (frames * FRAME_SIZE).div_ceil(1 << 20);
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

fn bind_queue(umem: &Umem, name: QueueName, mode: Mode) -> io::Result<Rings> {
    let mode_flag = match mode {
        Mode::ZeroCopy => BindFlags::XDP_ZEROCOPY,
        Mode::Copy => BindFlags::XDP_COPY,
    };
    let config = SocketConfig::builder()
        .rx_queue_size(ring_size(RX_RING))
        .tx_queue_size(ring_size(TX_RING))
        .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
        .bind_flags(mode_flag | BindFlags::XDP_USE_NEED_WAKEUP)
        .build();
    let device = name.device.parse().map_err(io::Error::other)?;
    let (tx, rx, rings) = retry_while(ErrorKind::ResourceBusy, || {
        // SAFETY: libxdp loads no program, so it has none to detach twice.
        unsafe { Socket::new(config, umem, &device, name.number) }.map_err(|error| os_error(&error))
    })?;
    let (fill, completions) = rings.ok_or(ErrorKind::ResourceBusy)?;

    let [options] = sockopt::get(rx.fd(), libc::SOL_XDP, libc::XDP_OPTIONS)?;
    if (options & libc::XDP_OPTIONS_ZEROCOPY != 0) != (mode == Mode::ZeroCopy) {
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

fn explain_bind(name: QueueName, mode: Mode, os: &io::Error) -> Error {
    let error = Error::system(
        format_args!("bind queue {} in {mode} mode", name.number),
        os,
    );
    match os.kind() {
        ErrorKind::ResourceBusy => error.with_cure("stop the AF_XDP program that `ss --xdp` shows"),
        _ => error,
    }
}
