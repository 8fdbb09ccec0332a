//! The lanes as Linux threads.

use std::fs;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::thread::{Pid, gettid};
use tightwire_dataplane::{Engine, Lanes, Ports, Threads};
use tightwire_host::machine::confine;
use tightwire_io::LanePorts;
use tightwire_sandbox::threads::watchdog::{Patience, Pulse};
use tightwire_sandbox::threads::{Role, spawn_prepared};
use tightwire_sys::clock;

use super::layout::Layout;
use crate::Failure;

/// By lane. The workers end with them.
pub struct LaneThreads(Vec<(JoinHandle<()>, Arc<OnceLock<Pid>>)>);

impl LaneThreads {
    pub fn launch(engine: Engine<LanePorts>, layout: &Layout) -> Result<(Lanes, Self), Failure> {
        for (worker, place) in engine.workers.into_iter().zip(layout.threads.lanes..) {
            let run = || {
                let pulse = Pulse::start(Patience::Packets, worker.waker());
                worker.run(|| pulse.beat());
            };
            spawn(layout, place, run)?;
        }
        let mut lanes = Vec::new();
        for (place, mut lane) in engine.lanes.into_iter().enumerate() {
            let id = Arc::new(OnceLock::new());
            let own_id = Arc::clone(&id);
            let run = move || {
                own_id.get_or_init(gettid);
                let pulse = Pulse::start(Patience::Packets, lane.ports_and_pools().0.waker());
                // It reads the clock once in each turn.
                lane.run(|| {
                    pulse.beat();
                    clock::now()
                });
            };
            lanes.push((spawn(layout, place, run)?, id));
        }
        Ok((engine.handle, Self(lanes)))
    }

    /// How long the lane has been ready to run without a core, in all. A kernel without
    /// `CONFIG_SCHED_INFO` does not tell.
    pub fn waited(&self, lane: usize) -> Duration {
        let nanos = self.0[lane].1.get().and_then(|id| {
            let path = format!("/proc/self/task/{}/schedstat", id.as_raw_nonzero());
            fs::read_to_string(path)
                .ok()?
                .split(' ')
                .nth(1)?
                .parse()
                .ok()
        });
        Duration::from_nanos(nanos.unwrap_or(0))
    }

    pub fn join(self) {
        // A panic would have ended the process.
        self.0.into_iter().for_each(|(thread, _)| _ = thread.join());
    }
}

/// Returns once the thread is on its CPUs, and can do no more than move packets.
fn spawn(
    layout: &Layout,
    place: usize,
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>, Failure> {
    let cpus = layout.placement.cpus_of(place).clone();
    let prepare = move || {
        if !cpus.is_empty()
            && let Err(error) = confine(&cpus)
        {
            tracing::warn!("cannot keep a thread on the CPUs {cpus:?}: {error}");
        }
        Role::PACKETS.assume();
    };
    let name = thread_name(layout.threads, place);
    Ok(spawn_prepared(&name, prepare, work)?)
}

/// `place` counts the lanes, and then the workers.
pub fn thread_name(threads: Threads, place: usize) -> String {
    match place.checked_sub(threads.lanes) {
        Some(worker) => format!("crypto-{}", worker + 1),
        None if threads.lanes == 1 => "lane".into(),
        None => format!("lane-{place}"),
    }
}
