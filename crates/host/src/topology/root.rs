//! Reads the small files of `/sys` and `/proc`.

use std::fmt::Display;
use std::fs;
use std::path::PathBuf;
use std::str::FromStr;

use rustix::thread::CpuSet;

/// The folder that holds `sys` and `proc`.
#[derive(Clone, Debug)]
pub struct SysRoot(PathBuf);

impl SysRoot {
    pub fn host() -> Self {
        Self::at("/")
    }

    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self(folder.into())
    }

    pub(super) fn path(&self, file: impl Display) -> PathBuf {
        self.0.join(file.to_string())
    }

    pub fn read<T: FromStr>(&self, file: impl Display) -> Option<T> {
        let text = fs::read_to_string(self.path(file)).ok()?;
        text.trim().parse().ok()
    }

    /// Reads a list such as `0-3,8`. The result is empty if the file cannot be read.
    pub(super) fn read_list(&self, file: impl Display) -> Vec<usize> {
        parse_list(&self.read::<String>(file).unwrap_or_default())
    }

    /// Returns the folder's entries whose names are numbers, in ascending order.
    pub(super) fn numbered(&self, folder: impl Display) -> Vec<u32> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten();
        let mut numbers: Vec<_> = entries
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .collect();
        numbers.sort_unstable();
        numbers
    }
}

pub(super) fn parse_list(text: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1))
    };
    text.split(',').filter_map(range).flatten().collect()
}

/// A fake `/sys` and `/proc` in a temporary folder.
#[cfg(test)]
pub(super) struct Fake(tempfile::TempDir);

#[cfg(test)]
impl Fake {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn root(&self) -> SysRoot {
        SysRoot::at(self.0.path())
    }

    pub fn write(&self, file: impl Display, text: impl Display) {
        let path = self.root().path(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    /// Gives the PCI device an interrupt that may run on CPUs 0 to 7.
    pub(crate) fn add_irq(&self, bus_address: &str, irq: u32, name: &str) {
        let device = format!("sys/bus/pci/devices/{bus_address}");
        self.write(format!("{device}/msi_irqs/{irq}"), "msix");
        self.write(format!("sys/kernel/irq/{irq}/actions"), name);
        self.write(format!("proc/irq/{irq}/smp_affinity_list"), "0-7");
    }
}
