//! Counts and drops the packets that leave the gateway. They are told apart by length, which no
//! tunnel hides.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use aya::maps::{Array, MapData, PerCpuArray};
use tightwire_tests::network::Link;
use tightwire_tests::wait_for;

use crate::network::programs::Attached;

const BUCKETS: usize = 128;
/// Each bucket covers this range of IP lengths. WireGuard pads to the same multiple.
pub const BUCKET_WIDTH: usize = 16;
/// A gateway that sends nothing for this long has emptied its queues.
const IDLE_TIME: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub enum Mode {
    Pass,
    Count,
    CountAndStamp,
}

pub struct Sink {
    _program: Attached,
    mode: Array<MapData, u32>,
    counters: PerCpuArray<MapData, [u64; 2 * BUCKETS]>,
}

/// The sink's counters for each length bucket.
#[derive(PartialEq)]
pub struct Counters {
    pub packets: [u64; BUCKETS],
    /// The time of the last arrival, on the monotonic clock.
    pub latest_ns: [u64; BUCKETS],
}

impl Sink {
    /// On veth the sink runs on the gateway's core, where XDP would cost a copy.
    pub fn attach(link: &Link) -> Result<Self> {
        let name = if link.is_veth()? {
            "sink_tc"
        } else {
            "sink_xdp"
        };
        let mut program = Attached::new(name, link)?;
        Ok(Self {
            mode: program.take_map("MODE")?,
            counters: program.take_map("COUNTERS")?,
            _program: program,
        })
    }

    pub fn set(&mut self, mode: Mode) -> Result<()> {
        Ok(self.mode.set(0, mode as u32, 0)?)
    }

    /// This takes one system call, so it can be used during a flood.
    pub fn read(&self) -> Result<Counters> {
        let mut sum = Counters {
            packets: [0; BUCKETS],
            latest_ns: [0; BUCKETS],
        };
        for of_cpu in self.counters.get(&0, 0)?.iter() {
            for bucket in 0..BUCKETS {
                sum.packets[bucket] += of_cpu[bucket];
                sum.latest_ns[bucket] = sum.latest_ns[bucket].max(of_cpu[BUCKETS + bucket]);
            }
        }
        Ok(sum)
    }

    /// Reads the counters once the gateway has emptied its queues.
    pub fn settled(&self) -> Result<Counters> {
        wait_for("the packets to stop", || {
            let before = self.read()?;
            sleep(IDLE_TIME);
            Ok(Some(self.read()?).filter(|after| *after == before))
        })
    }
}
