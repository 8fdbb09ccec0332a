//! The AF_XDP floor: one thread that forwards between two ports, and changes only the MACs.
//!
//! The floor has Tightwire's ring sizes, batch size, send budget and spin time, and a trivial XDP
//! program.

mod port;

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tightwire_dataplane::BATCH;
use tightwire_dataplane::geometry::{FILL_RING, FRAME_SIZE, TX_RING};
use tightwire_tests::network::Namespace;
use xsk_rs::config::{FrameSize, QueueSize, UmemConfig};
use xsk_rs::{FrameDesc, Umem};

use super::Node;
use port::Port;

const SPIN: Duration = Duration::from_micros(20);
/// The thread checks this often whether it should stop.
const MAX_SLEEP: Duration = Duration::from_millis(20);

/// The floor forwards until this is dropped.
pub struct Floor {
    should_stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<Result<()>>>,
}

struct Forwarder {
    umem: Umem,
    ports: [Port; 2],
    free: Vec<FrameDesc>,
    reorders: bool,
    /// The number of batches received on each port.
    batches: [usize; 2],
}

impl Floor {
    /// With `reorders`, the halves of every second batch are swapped. That imitates two independent
    /// workers, of which either may finish first.
    pub fn start(namespace: &Namespace, node: &Node, reorders: bool) -> Result<Self> {
        let forwarder = namespace.enter(|| Forwarder::new(node, reorders))?;
        let should_stop = Arc::new(AtomicBool::new(false));
        let (namespace, flag) = (namespace.clone(), Arc::clone(&should_stop));
        let thread = thread::spawn(move || namespace.enter(|| forwarder.run(&flag)));
        Ok(Self {
            should_stop,
            thread: Some(thread),
        })
    }
}

impl Drop for Floor {
    fn drop(&mut self) {
        self.should_stop.store(true, Relaxed);
        if let Some(Ok(Err(error))) = self.thread.take().map(JoinHandle::join) {
            eprintln!("warning: the floor has failed: {error:#}");
        }
    }
}

impl Forwarder {
    fn new(node: &Node, reorders: bool) -> Result<Self> {
        let queues = (node.ports.each_ref()).map(|link| link.channels().unwrap_or(1).max(1));
        let frames = (queues[0] + queues[1]) * FILL_RING as u32 + 2 * (TX_RING + BATCH) as u32;
        let config = UmemConfig::builder()
            .frame_size(FrameSize::new(FRAME_SIZE as u32)?)
            .fill_queue_size(QueueSize::new(FILL_RING as u32)?)
            .comp_queue_size(QueueSize::new(TX_RING as u32)?)
            .build()?;
        let (umem, free) = Umem::new(config, NonZeroU32::new(frames).context("no frames")?, false)?;
        // Sockets that share a UMEM share a mode.
        let must_copy = node.ports[0].is_veth()? || node.ports[1].is_veth()?;
        let open = |port: usize| {
            let (link, neighbour) = (&node.ports[port], node.neighbours[port]);
            Port::open(&umem, link, queues[port], neighbour, must_copy)
        };
        Ok(Self {
            ports: [open(0)?, open(1)?],
            umem,
            free,
            reorders,
            batches: [0; 2],
        })
    }

    fn run(mut self, should_stop: &AtomicBool) -> Result<()> {
        let (mut batch, mut last_work) = (Vec::with_capacity(BATCH), Instant::now());
        while !should_stop.load(Relaxed) {
            let now = Instant::now();
            for from in 0..2 {
                self.ports[from].receive(&mut batch);
                if !batch.is_empty() {
                    self.forward(from, &mut batch);
                    last_work = now;
                }
            }
            let mut has_unsent = false;
            for port in &mut self.ports {
                has_unsent |= port.flush(&mut self.free)?;
            }
            if has_unsent || now < last_work + SPIN {
                std::hint::spin_loop();
            } else {
                self.sleep()?;
            }
        }
        Ok(())
    }

    /// Transmits `batch` on the other port, and leaves it empty.
    fn forward(&mut self, from: usize, batch: &mut Vec<FrameDesc>) {
        self.batches[from] += 1;
        if self.reorders && self.batches[from].is_multiple_of(2) {
            let half = batch.len() / 2;
            batch.rotate_left(half);
        }
        self.ports[1 - from].transmit(&self.umem, batch);
        // Frames that are still in the batch found the transmit ring full.
        self.free.append(batch);
    }

    fn sleep(&self) -> Result<()> {
        let sockets = self.ports.iter().flat_map(Port::sockets);
        let watch = |socket| PollFd::from_borrowed_fd(socket, PollFlags::IN);
        let mut sockets: Vec<_> = sockets.map(watch).collect();
        match poll(&mut sockets, Some(&Timespec::try_from(MAX_SLEEP)?)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
