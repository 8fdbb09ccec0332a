//! The AF_XDP floor: one thread that forwards between two ports, and changes only the MACs.
//!
//! Its rings, batches, send budget and spinning are Tightwire's, and its XDP program is trivial.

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

use super::Station;
use port::Port;

const SPIN: Duration = Duration::from_micros(20);
/// How late it notices that it is to stop.
const LONGEST_SLEEP: Duration = Duration::from_millis(20);

/// Forwards until it is dropped.
pub struct Floor {
    is_over: Arc<AtomicBool>,
    thread: Option<JoinHandle<Result<()>>>,
}

struct Forwarder {
    umem: Umem,
    ports: [Port; 2],
    free: Vec<FrameDesc>,
    overtakes: bool,
    /// The batches that each port has given.
    batches: [usize; 2],
}

impl Floor {
    /// If it `overtakes`, it acts as two independent workers would that each take half of a batch,
    /// and of which either may be done first.
    pub fn start(namespace: &Namespace, station: &Station, overtakes: bool) -> Result<Self> {
        let forwarder = namespace.enter(|| Forwarder::new(station, overtakes))?;
        let is_over = Arc::new(AtomicBool::new(false));
        let (namespace, flag) = (namespace.clone(), Arc::clone(&is_over));
        let thread = thread::spawn(move || namespace.enter(|| forwarder.run(&flag)));
        Ok(Self {
            is_over,
            thread: Some(thread),
        })
    }
}

impl Drop for Floor {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
        if let Some(Ok(Err(error))) = self.thread.take().map(JoinHandle::join) {
            eprintln!("warning: the floor has failed: {error:#}");
        }
    }
}

impl Forwarder {
    fn new(station: &Station, overtakes: bool) -> Result<Self> {
        let queues = (station.ports.each_ref()).map(|link| link.channels().unwrap_or(1).max(1));
        let frames = (queues[0] + queues[1]) * FILL_RING as u32 + 2 * (TX_RING + BATCH) as u32;
        let config = UmemConfig::builder()
            .frame_size(FrameSize::new(FRAME_SIZE as u32)?)
            .fill_queue_size(QueueSize::new(FILL_RING as u32)?)
            .comp_queue_size(QueueSize::new(TX_RING as u32)?)
            .build()?;
        let (umem, free) = Umem::new(config, NonZeroU32::new(frames).context("no frames")?, false)?;
        // Sockets that share a UMEM share a mode.
        let must_copy = station.ports[0].is_veth()? || station.ports[1].is_veth()?;
        let open = |port: usize| {
            let (link, neighbour) = (&station.ports[port], station.neighbours[port]);
            Port::open(&umem, link, queues[port], neighbour, must_copy)
        };
        Ok(Self {
            ports: [open(0)?, open(1)?],
            umem,
            free,
            overtakes,
            batches: [0; 2],
        })
    }

    fn run(mut self, is_over: &AtomicBool) -> Result<()> {
        let (mut batch, mut last_work) = (Vec::with_capacity(BATCH), Instant::now());
        while !is_over.load(Relaxed) {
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

    /// Empties `batch`.
    fn forward(&mut self, from: usize, batch: &mut Vec<FrameDesc>) {
        self.batches[from] += 1;
        if self.overtakes && self.batches[from].is_multiple_of(2) {
            let half = batch.len() / 2;
            batch.rotate_left(half);
        }
        self.ports[1 - from].transmit(&self.umem, batch);
        // The ring had no room for these.
        self.free.append(batch);
    }

    fn sleep(&self) -> Result<()> {
        let sockets = self.ports.iter().flat_map(Port::sockets);
        let watch = |socket| PollFd::from_borrowed_fd(socket, PollFlags::IN);
        let mut sockets: Vec<_> = sockets.map(watch).collect();
        match poll(&mut sockets, Some(&Timespec::try_from(LONGEST_SLEEP)?)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}
