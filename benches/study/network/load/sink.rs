//! Counts and drops what leaves the gateway, by length, which every tunnel gives away.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use aya::maps::{Array, MapData, PerCpuArray};
use tightwire_tests::network::Link;
use tightwire_tests::wait_for;

use crate::network::programs::Attached;

const CLASSES: usize = 128;
/// Bytes of IP length in a class. It is what WireGuard pads to.
pub const CLASS_WIDTH: usize = 16;
/// A gateway that sends nothing for this long has emptied its queues.
const SILENCE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub enum Mode {
    Pass,
    Count,
    CountAndStamp,
}

pub struct Sink {
    _program: Attached,
    mode: Array<MapData, u32>,
    tally: PerCpuArray<MapData, [u64; 2 * CLASSES]>,
}

/// By class.
#[derive(PartialEq)]
pub struct Tally {
    pub packets: [u64; CLASSES],
    /// On the monotonic clock.
    pub latest_ns: [u64; CLASSES],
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
            tally: program.take_map("TALLY")?,
            _program: program,
        })
    }

    pub fn set(&mut self, mode: Mode) -> Result<()> {
        Ok(self.mode.set(0, mode as u32, 0)?)
    }

    /// One system call, so it can be made during a flood.
    pub fn read(&self) -> Result<Tally> {
        let mut sum = Tally {
            packets: [0; CLASSES],
            latest_ns: [0; CLASSES],
        };
        for of_cpu in self.tally.get(&0, 0)?.iter() {
            for class in 0..CLASSES {
                sum.packets[class] += of_cpu[class];
                sum.latest_ns[class] = sum.latest_ns[class].max(of_cpu[CLASSES + class]);
            }
        }
        Ok(sum)
    }

    /// Once the gateway has emptied its queues.
    pub fn settled(&self) -> Result<Tally> {
        wait_for("the packets to stop", || {
            let before = self.read()?;
            sleep(SILENCE);
            Ok(Some(self.read()?).filter(|after| *after == before))
        })
    }
}
