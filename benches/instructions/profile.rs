//! Attributes a case's instructions to functions and components, from perf's samples in the guest.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Result, ensure};
use tightwire_benches::markdown;

use crate::flow::{BURST, Flow};

/// The instructions between two samples.
const PERIOD: u64 = 50_000;
/// With this many samples, a component with a fifth of the instructions has an error of 1.5%.
const SAMPLES: u64 = 20_000;
const FUNCTIONS_SHOWN: usize = 30;
const COMPONENTS: [&str; 5] = [KERNEL, XDP, LANE, CIPHER, OTHER];
const KERNEL: &str = "driver and kernel";
const XDP: &str = "XDP program";
const LANE: &str = "lane";
const CIPHER: &str = "cipher";
const OTHER: &str = "other threads";
/// Parts of the names of the cipher's functions, in Tightwire and in the kernel.
const CIPHER_NAMES: [&str; 4] = ["tightwire_crypto", "aws_lc", "chacha", "poly1305"];

/// Instructions per packet, by component and function.
pub struct Profile(BTreeMap<(&'static str, String), f64>);

impl Profile {
    /// Sampling costs instructions itself, so the samples only divide `count`, which was measured
    /// without perf.
    pub fn record(flow: &mut Flow, count: f64) -> Result<Self> {
        flow.setup.guest.run(&format!("start_perf {PERIOD}"))?;
        for _ in 0..SAMPLES * PERIOD / (BURST as u64 * count as u64) {
            flow.burst()?;
        }
        let guest = &mut *flow.setup.guest;
        guest.run("stop_perf")?;

        // perf would take seconds to read the kernel's symbols in the guest.
        let kallsyms = fs::read_to_string(guest.shared_file("kallsyms"))?;
        let kernel: BTreeMap<_, _> = (kallsyms.lines())
            .filter_map(|line| {
                let mut words = line.split_whitespace();
                Some((u64::from_str_radix(words.next()?, 16).ok()?, words.nth(1)?))
            })
            .collect();
        let mut functions = BTreeMap::new();
        let samples = fs::read_to_string(guest.shared_file("samples"))?;
        for (component, function) in samples.lines().filter_map(|line| classify(line, &kernel)) {
            *functions.entry((component, function.into())).or_default() += 1.0;
        }
        let total: f64 = functions.values().sum();
        ensure!(total > 0.0, "perf has recorded no samples");
        functions.values_mut().for_each(|it| *it *= count / total);
        Ok(Self(functions))
    }
}

/// The component and function of a line of `perf script`, unless the guest was idle or in perf.
fn classify<'a>(line: &'a str, kernel: &BTreeMap<u64, &'a str>) -> Option<(&'static str, &'a str)> {
    // The thread's name is padded to 16 characters, and may contain spaces.
    let (thread, rest) = line.split_at_checked(16)?;
    let (address, function) = rest.trim().split_once(' ')?;
    let address = u64::from_str_radix(address, 16).ok()?;
    let (component, function) = match kernel.range(..=address).next_back() {
        Some((_, &name)) if address >> 63 == 1 && name.starts_with("bpf_prog_") => (XDP, name),
        Some((_, &name)) if address >> 63 == 1 => (KERNEL, name),
        // This includes the library functions that the lane calls, such as memcpy.
        _ if thread.trim() == "lane" => (LANE, function),
        _ => (OTHER, function),
    };
    if thread.trim() == "perf" || function.ends_with("safe_halt") {
        return None;
    }
    let is_cipher = CIPHER_NAMES.iter().any(|name| function.contains(name));
    Some((if is_cipher { CIPHER } else { component }, function))
}

/// Prints each case's costliest functions, and then all cases by component.
pub fn print(profiles: &[(String, Profile)]) {
    let head = ["Instructions per packet"].into_iter().chain(COMPONENTS);
    let mut summary = vec![Vec::from_iter(head.map(String::from))];
    for (case, Profile(functions)) in profiles {
        let mut functions = Vec::from_iter(functions);
        functions.sort_by(|(_, one), (_, other)| other.total_cmp(one));
        println!("\n{case}");
        for ((component, function), count) in functions.iter().take(FUNCTIONS_SHOWN) {
            println!("{count:7.0}  {component:17}  {function}");
        }
        let sums = COMPONENTS.map(|wanted| {
            let own = functions.iter().filter(|((it, _), _)| *it == wanted);
            format!("{:.0}", own.fold(0.0, |sum, (_, count)| sum + *count))
        });
        summary.push([case.clone()].into_iter().chain(sums).collect());
    }
    if !profiles.is_empty() {
        print!("\n{}", markdown(&summary));
    }
}
