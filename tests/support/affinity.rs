//! Starts a gateway with computed settings, and reads the kernel's view of its threads.

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::rig::{Network, threads};
use crate::{Dataplane, Gateway, binary};

/// `options` are further lines of `[dataplane]`.
pub fn start_with(network: &Network, options: &str) -> Gateway {
    let dataplane = Dataplane {
        options: vec![&*options.to_owned().leak()].leak(),
        ..network.setup.dataplane
    };
    let tunnels = std::slice::from_ref(&network.ours);
    Gateway::start(binary(), &network.near.gateway, tunnels, dataplane).unwrap()
}

/// The CPUs of each thread whose name starts with `kind`, in the order of their names.
pub fn affinities(gateway: &Gateway, kind: &str) -> Vec<Vec<usize>> {
    let cpus = |thread| {
        let mask = sched_getaffinity(Pid::from_raw(thread as i32)).unwrap();
        (0..CpuSet::MAX_CPU)
            .filter(|&cpu| mask.is_set(cpu))
            .collect()
    };
    numbers(gateway, kind, "Pid")
        .into_iter()
        .map(cpus)
        .collect()
}

/// The voluntary context switches of the threads whose names start with `kind`.
pub fn sleeps(gateway: &Gateway, kind: &str) -> u64 {
    numbers(gateway, kind, "voluntary_ctxt_switches")
        .iter()
        .sum()
}

fn numbers(gateway: &Gateway, kind: &str, field: &str) -> Vec<u64> {
    let mut all = threads(gateway.id());
    all.retain(|status| status.starts_with(&format!("Name:\t{kind}")));
    all.sort();
    let number = |status: &String| {
        let (_, rest) = status.split_once(&format!("\n{field}:\t")).unwrap();
        rest.lines().next().unwrap().parse().unwrap()
    };
    all.iter().map(number).collect()
}
