//! The emulated machine's kernel, CPUs and memory.

use clap::{Args, Parser, ValueEnum};
use serde_json::{Value, json};

use super::cables;
use crate::kernel::{Kernel, NEWEST};

/// The last of Debian's kernels whose virtio-net and igb have no zero-copy.
const LAST_WITHOUT_ZERO_COPY: [u32; 2] = [6, 12];
const MEMORY_MIB: u32 = 2048;

#[derive(Args, Clone)]
pub struct Machine {
    /// A Linux series that Debian has, such as 6.1 or 6.12
    #[arg(long, default_value = NEWEST, value_name = "SERIES")]
    pub kernel: String,
    /// The model of the gateway's NICs
    #[arg(long, value_enum, default_value_t = Nic::Virtio)]
    pub nic: Nic,
    /// The model of the CPUs
    #[arg(long, value_enum, default_value_t = Cpu::Avx2)]
    pub cpu: Cpu,
    /// The number of CPUs
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=64))]
    pub cpus: u8,
    /// The number of NUMA nodes; the CPUs are assigned to them round-robin
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=2))]
    pub nodes: u8,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Nic {
    Virtio,
    Igb,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Cpu {
    /// Haswell: AVX2, and no AVX-512
    Avx2,
    /// Nehalem: no AVX
    NoAvx,
}

#[derive(Parser)]
#[command(no_binary_name = true)]
struct CommandLine {
    #[command(flatten)]
    machine: Machine,
}

impl Machine {
    /// The machine that these options of `cargo xtask vm` describe.
    pub fn of(options: &str) -> Result<Self, clap::Error> {
        Ok(CommandLine::try_parse_from(options.split_whitespace())?.machine)
    }

    /// QEMU's options for the CPUs and the memory. `cpu_flags` is appended to the CPU's model.
    pub fn qemu_options(&self, cpu_flags: &str) -> String {
        // TCG lacks the features that are removed here, and would warn about each.
        let cpu = match self.cpu {
            Cpu::Avx2 => "Haswell-v4,-pcid,-x2apic,-tsc-deadline,-invpcid,-spec-ctrl",
            Cpu::NoAvx => "Nehalem",
        };
        let (cpus, nodes) = (self.cpus, self.numa_options());
        format!("-accel tcg -machine q35 -m {MEMORY_MIB} -cpu {cpu}{cpu_flags} -smp {cpus}{nodes}")
    }

    fn numa_options(&self) -> String {
        if self.nodes == 1 {
            return String::new();
        }
        let size = MEMORY_MIB / u32::from(self.nodes);
        let node = |node| {
            let cpus = (node..self.cpus).step_by(self.nodes.into());
            let cpus: String = cpus.map(|cpu| format!(",cpus={cpu}")).collect();
            format!(
                " -object memory-backend-ram,id=ram{node},size={size}M -numa node,memdev=ram{node}{cpus}"
            )
        };
        // A socket cannot span nodes.
        format!(",sockets={}", self.cpus) + &(0..self.nodes).map(node).collect::<String>()
    }

    /// What the tests may use and should expect. `tightwire_tests::Guest` reads it.
    pub fn description(&self, kernel: &Kernel) -> Value {
        json!({
            "zero_copy": kernel.is_newer_than(LAST_WITHOUT_ZERO_COPY),
            "cipher": match self.cpu {
                Cpu::Avx2 => "avx2",
                Cpu::NoAvx => "portable",
            },
            "cpus": self.cpus,
            "nodes": self.nodes,
            "cables": cables::description(self.nic),
        })
    }
}
