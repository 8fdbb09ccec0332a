//! Where the measurements run.

use std::sync::OnceLock;
use std::thread;

use tightwire_host::topology::{Topology, set_affinity};

/// One CPU of each core that the process may use, node by node, as many as its quota allows.
pub fn cpus() -> &'static [usize] {
    // This is read once, since a pinned thread would find only its own CPU.
    static CPUS: OnceLock<Vec<usize>> = OnceLock::new();
    CPUS.get_or_init(|| {
        let Topology { mut cpus, quota } = Topology::of_host();
        cpus.retain(|cpu| cpu.is_allowed);
        cpus.sort_by_key(|cpu| (cpu.node, cpu.core));
        cpus.dedup_by_key(|cpu| cpu.core);
        cpus.iter().map(|cpu| cpu.number).take(quota).collect()
    })
}

/// Pins the calling thread to the CPU for the thread with this index.
pub(crate) fn pin(index: usize) {
    // Unpinned, the figures are only noisier.
    let _ = set_affinity(&[cpus()[index % cpus().len()]]);
}

/// Runs `work` on the first lane's core, because other cores may be of another kind.
pub fn on_first_cpu<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let pinned = || {
        pin(0);
        work()
    };
    let outcome = thread::scope(|scope| scope.spawn(pinned).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
