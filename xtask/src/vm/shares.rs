//! The host's directories that the guest mounts over 9p.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::qemu::option;
use crate::cache;
use crate::command::{target_directory, workspace};
use crate::kernel::Kernel;

pub struct Share {
    tag: &'static str,
    host: PathBuf,
    guest: PathBuf,
}

/// The only share that the guest can write to.
const RESULTS: &str = "results";

/// The workspace and the target directory keep their paths, because test binaries have those paths
/// built in.
pub fn all(kernel: &Kernel, results: &Path) -> Result<Vec<Share>> {
    let in_place = |tag, path: PathBuf| Share {
        tag,
        host: path.clone(),
        guest: path,
    };
    let under_tag = |tag, path: &Path| Share {
        tag,
        host: path.into(),
        guest: Path::new("/").join(tag),
    };
    Ok(vec![
        in_place("usr", "/usr".into()),
        // Programs such as iptables and awk are links through this directory.
        in_place("alternatives", "/etc/alternatives".into()),
        in_place("workspace", workspace()),
        in_place("target", target_directory()?),
        under_tag("kernel", &kernel.root),
        under_tag("tools", &cache::bin()?),
        under_tag(RESULTS, results),
    ])
}

impl Share {
    pub fn qemu_arguments(&self) -> [String; 2] {
        let Self { tag, host, .. } = self;
        let readonly = if *tag == RESULTS { "off" } else { "on" };
        let settings = "security_model=none,multidevs=remap";
        let settings = format!("local,mount_tag={tag},{settings},readonly={readonly},path=");
        ["-virtfs".into(), option(&settings, host)]
    }

    /// The share's line in `/mounts`, which init.sh reads.
    pub fn mount(&self) -> String {
        let options = match self.tag {
            RESULTS => "rw",
            _ => "ro,cache=loose",
        };
        format!("{} {options} {}\n", self.tag, self.guest.display())
    }
}
