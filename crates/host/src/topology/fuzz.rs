//! Fuzz target: the names of interrupts, and lists of CPUs.

use rustix::thread::CpuSet;
use tightwire_fuzz::fuzz;

use super::{queue_irqs, root};

#[test]
fn sysfs_files() {
    let samples = ["0-3,8,10-11", "ice-eth0-TxRx-1", "mlx5_comp0@pci:0000:01"];
    fuzz(10_000, &samples, |input| {
        let text = String::from_utf8_lossy(input);
        let (cpus, queue) = (root::parse_list(&text), queue_irqs::parse(&text));
        assert!(cpus.iter().all(|&cpu| cpu < CpuSet::MAX_CPU));
        assert!(queue.is_none_or(|(owner, _)| text.starts_with(owner)));
        !cpus.is_empty() || queue.is_some()
    });
}
