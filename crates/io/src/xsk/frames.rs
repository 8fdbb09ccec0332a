//! The memory of one UMEM, in huge pages where there are any.
#![allow(unsafe_code)]

use std::num::NonZeroU32;
use std::ptr::NonNull;
use std::thread;
use std::time::{Duration, Instant};

use tightwire_dataplane::Pool;
use tightwire_dataplane::geometry::TX_RING;
use tightwire_host::machine::Root;
use tightwire_host::machine::memory::{self, HUGE_PAGE, HugePages};
use tightwire_sys::Error;
use xsk_rs::Umem;
use xsk_rs::config::{FrameSize, QueueSize, UmemConfig};

use super::descriptor::{descriptor, has_known_layout};
use super::shape::Layout;
use crate::xdp::os_error;

const HUGE_PAGE_RETRY: Duration = Duration::from_millis(10);

/// Where frames should be.
#[derive(Clone, Copy)]
pub(crate) struct Home {
    pub node: Option<usize>,
    /// Until then, huge pages that are taken may be those of our last frames, which Linux frees in
    /// the background.
    pub patience: Instant,
}

/// Where the frames of one UMEM are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FramePool {
    pub bytes: usize,
    pub huge_pages: bool,
    /// That of the first frame. `None` on a kernel without NUMA.
    pub node: Option<usize>,
}

pub(super) struct Frames {
    pub umem: Umem,
    pub pool: Pool,
    pub found: FramePool,
}

impl Frames {
    /// It may have more ordinary frames than `layout` asks for.
    pub fn new(layout: Layout, fill_ring: usize, home: Home) -> Result<Self, Error> {
        if !has_known_layout() {
            return Err(Error::new(
                "this build lays out AF_XDP descriptors in an unknown way",
                "build with --locked, and without -Z randomize-layout",
            ));
        }
        let config = UmemConfig::builder()
            .frame_size(FrameSize::new(layout.size as u32).expect("AF_XDP allows this size"))
            .fill_queue_size(ring_size(fill_ring))
            .comp_queue_size(ring_size(TX_RING))
            .build()
            .expect("the headroom fits the frame");
        // Linux unmaps huge pages only whole.
        let pages = layout.bytes().div_ceil(HUGE_PAGE);
        let count = layout.count + (pages * HUGE_PAGE - layout.bytes()) / layout.size;
        if home.has_huge_pages(pages)
            && let Ok(frames) = Self::map(config, Layout { count, ..layout }, true)
        {
            return Ok(frames);
        }
        Self::map(config, layout, false)
    }

    fn map(config: UmemConfig, layout: Layout, huge_pages: bool) -> Result<Self, Error> {
        let (Layout { size, count, jumbo }, bytes) = (layout, layout.bytes());
        let chunks = NonZeroU32::new((bytes / size) as u32).expect("an umem has frames");
        let (umem, _) = Umem::new(config, chunks, huge_pages).map_err(|error| {
            let (os, mebibytes) = (os_error(&error), bytes.div_ceil(1 << 20));
            let error = Error::system(format_args!("set up a {mebibytes} MiB frame pool"), &os);
        match os.raw_os_error() {
            Some(libc::ENOBUFS) => error.with_cure(
                "it exceeds the locked-memory limit: grant CAP_IPC_LOCK, or set LimitMEMLOCK=infinity",
            ),
            Some(libc::EPERM) => error.with_cure("run as root, or grant CAP_NET_RAW"),
            Some(libc::EAFNOSUPPORT) => error.with_cure("use a kernel with CONFIG_XDP_SOCKETS"),
            _ => error,
        }
    })?;
        let mut first = descriptor(0, 0);
        // SAFETY: address zero is the start of this UMEM, and no ring has a frame yet.
        let base = NonNull::from(unsafe { umem.data_mut(&mut first) }.contents_mut()).cast();
        // SAFETY: the UMEM is a zeroed mapping of that many frames, and its clone keeps it mapped.
        // Its sockets' rings get frames from this pool alone.
        let pool = unsafe { Pool::new(base, size, count, jumbo, Box::new(umem.clone())) };
        let node = memory::node_of(base);
        let found = FramePool {
            bytes,
            huge_pages,
            node,
        };
        Ok(Self { umem, pool, found })
    }
}

impl Home {
    /// Ordinary pages on the right node are better than huge ones on another.
    fn has_huge_pages(self, needed: usize) -> bool {
        loop {
            let HugePages { total, free } = HugePages::count(&Root::host(), self.node);
            if free >= needed || total < needed || Instant::now() >= self.patience {
                return free >= needed;
            }
            thread::sleep(HUGE_PAGE_RETRY);
        }
    }
}

pub(super) fn ring_size(size: usize) -> QueueSize {
    QueueSize::new(size as u32).expect("ring sizes are powers of two")
}
