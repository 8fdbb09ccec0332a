//! Allocates the memory of one UMEM, in huge pages if there are any.
#![allow(unsafe_code)]

use std::num::NonZeroU32;
use std::ptr::NonNull;
use std::thread;
use std::time::{Duration, Instant};

use tightwire_dataplane::Pool;
use tightwire_dataplane::geometry::TX_RING;
use tightwire_host::topology::SysRoot;
use tightwire_host::topology::memory::{self, HUGE_PAGE, HugePages};
use tightwire_sys::Error;
use xsk_rs::Umem;
use xsk_rs::config::{FrameSize, QueueSize, UmemConfig};

use super::descriptor::{descriptor, has_known_layout};
use super::settings::Layout;
use crate::xdp::os_error;

const HUGE_PAGE_RETRY: Duration = Duration::from_millis(10);

/// Where to allocate a UMEM.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub node: Option<usize>,
    /// How long to wait for huge pages. Our previous UMEM may still hold them, since Linux frees it
    /// in the background.
    pub deadline: Instant,
}

/// The size and location of a UMEM's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FramePool {
    pub bytes: usize,
    pub huge_pages: bool,
    /// The NUMA node of the first frame. `None` on a kernel without NUMA.
    pub node: Option<usize>,
}

pub(super) struct UmemMemory {
    pub umem: Umem,
    pub pool: Pool,
    pub info: FramePool,
}

impl UmemMemory {
    /// The UMEM may get more ordinary frames than `layout` asks for, to fill its last huge page.
    pub fn new(layout: Layout, fill_ring: usize, placement: Placement) -> Result<Self, Error> {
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
        // Linux unmaps only whole huge pages.
        let pages = layout.bytes().div_ceil(HUGE_PAGE);
        let count = layout.count + (pages * HUGE_PAGE - layout.bytes()) / layout.size;
        if placement.has_huge_pages(pages)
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
            let cure = match os.raw_os_error() {
                Some(libc::ENOBUFS) => {
                    "it exceeds the locked-memory limit: grant CAP_IPC_LOCK, or set \
                     LimitMEMLOCK=infinity"
                }
                Some(libc::EPERM) => "run as root, or grant CAP_NET_RAW",
                Some(libc::EAFNOSUPPORT) => "use a kernel with CONFIG_XDP_SOCKETS",
                _ => return error,
            };
            error.with_cure(cure)
        })?;
        let mut first = descriptor(0, 0);
        // SAFETY: address zero is the start of this UMEM, and no ring has a frame yet.
        let base = NonNull::from(unsafe { umem.data_mut(&mut first) }.contents_mut()).cast();
        // SAFETY: the UMEM is a zeroed mapping of that many frames, and its clone keeps it mapped.
        // Its sockets' rings get frames from this pool alone.
        let pool = unsafe { Pool::new(base, size, count, jumbo, Box::new(umem.clone())) };
        let node = memory::node_of(base);
        let info = FramePool {
            bytes,
            huge_pages,
            node,
        };
        Ok(Self { umem, pool, info })
    }
}

impl Placement {
    /// Counts only the wanted node, since its ordinary pages beat another node's huge pages.
    fn has_huge_pages(self, needed: usize) -> bool {
        loop {
            let HugePages { total, free } = HugePages::count(&SysRoot::host(), self.node);
            if free >= needed || total < needed || Instant::now() >= self.deadline {
                return free >= needed;
            }
            thread::sleep(HUGE_PAGE_RETRY);
        }
    }
}

pub(super) fn ring_size(size: usize) -> QueueSize {
    QueueSize::new(size as u32).expect("ring sizes are powers of two")
}
