//! Runs the lanes and crypto workers on threads of their own.

use std::fs;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::thread::{Pid, gettid};
use tightwire_dataplane::{Engine, Lanes, Ports, Threads};
use tightwire_host::topology::set_affinity;
use tightwire_io::LanePorts;
use tightwire_sandbox::threads::watchdog::{HangLimit, Heartbeat};
use tightwire_sandbox::threads::{Role, spawn_prepared};
use tightwire_sys::clock;

use crate::Failure;
use crate::daemon::layout::Layout;

/// Each lane's thread and its ID. The workers end when the lanes do.
pub struct LaneThreads(Vec<(JoinHandle<()>, Arc<OnceLock<Pid>>)>);

impl LaneThreads {
    pub fn launch(engine: Engine<LanePorts>, layout: &Layout) -> Result<(Lanes, Self), Failure> {
        for (worker, index) in engine.workers.into_iter().zip(layout.threads.lanes..) {
            let run = || {
                let heartbeat = Heartbeat::start(HangLimit::Packets, worker.waker());
                worker.run(|| heartbeat.beat());
            };
            spawn(layout, index, run)?;
        }
        let mut lanes = Vec::new();
        for (index, mut lane) in engine.lanes.into_iter().enumerate() {
            let id = Arc::new(OnceLock::new());
            let own_id = Arc::clone(&id);
            let run = move || {
                own_id.get_or_init(gettid);
                let heartbeat =
                    Heartbeat::start(HangLimit::Packets, lane.ports_and_pools().0.waker());
                // The lane calls this once in each round of its loop.
                lane.run(|| {
                    heartbeat.beat();
                    clock::now()
                });
            };
            lanes.push((spawn(layout, index, run)?, id));
        }
        Ok((engine.handle, Self(lanes)))
    }

    /// The total time that the lane has waited for a CPU. It is zero on a kernel without
    /// `CONFIG_SCHED_INFO`.
    pub fn run_delay(&self, lane: usize) -> Duration {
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

/// Returns once the thread is pinned to its CPUs, and has dropped its privileges.
fn spawn(
    layout: &Layout,
    index: usize,
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>, Failure> {
    let cpus = layout.placement.cpus_of(index).clone();
    let prepare = move || {
        if !cpus.is_empty()
            && let Err(error) = set_affinity(&cpus)
        {
            tracing::warn!("cannot keep a thread on the CPUs {cpus:?}: {error}");
        }
        Role::PACKETS.assume();
    };
    let name = thread_name(layout.threads, index);
    Ok(spawn_prepared(&name, prepare, work)?)
}

/// `index` counts the lanes first, and then the workers.
pub fn thread_name(threads: Threads, index: usize) -> String {
    match index.checked_sub(threads.lanes) {
        Some(worker) => format!("crypto-{}", worker + 1),
        None if threads.lanes == 1 => "lane".into(),
        None => format!("lane-{index}"),
    }
}
