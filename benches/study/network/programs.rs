//! Compiles, loads and attaches `programs.c`.

use std::fs;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use aya::maps::{Map, MapError};
use aya::programs::{Program, SchedClassifier, TcAttachType, Xdp, XdpMode, tc};
use aya::util::KernelVersion;
use tightwire_tests::network::Link;

/// On older kernels, a tc program needs a clsact qdisc.
const TCX_SINCE: KernelVersion = KernelVersion::new(6, 6, 0);

/// A BPF program with its own maps. Dropping this detaches the program.
pub struct Attached(Ebpf);

impl Attached {
    /// Attaches the program `name` to the ingress of `link`, at XDP or tc according to the
    /// program's type.
    pub fn new(name: &str, link: &Link) -> Result<Self> {
        let (mut object, device) = (Ebpf::load(object()?)?, link.name());
        let attach = || match object.program_mut(name).context("it does not exist")? {
            Program::Xdp(program) => attach_xdp(program, device),
            other => attach_tc(other.try_into()?, device),
        };
        (link.namespace().enter(attach))
            .with_context(|| format!("cannot attach the program {name} to {device}"))?;
        Ok(Self(object))
    }

    pub fn take_map<T: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> Result<T> {
        let map = self.0.take_map(name);
        Ok(map.with_context(|| format!("no map {name}"))?.try_into()?)
    }
}

fn attach_xdp(program: &mut Xdp, device: &str) -> Result<()> {
    program.load()?;
    program.attach(device, XdpMode::Driver)?;
    Ok(())
}

fn attach_tc(program: &mut SchedClassifier, device: &str) -> Result<()> {
    if KernelVersion::current().is_ok_and(|version| version < TCX_SINCE) {
        tc::qdisc_add_clsact(device)?;
    }
    program.load()?;
    program.attach(device, TcAttachType::Ingress)?;
    Ok(())
}

fn object() -> Result<&'static [u8]> {
    static OBJECT: OnceLock<Vec<u8>> = OnceLock::new();
    if let Some(object) = OBJECT.get() {
        return Ok(object);
    }
    let source = tempfile::NamedTempFile::new()?;
    fs::write(&source, include_str!("programs.c"))?;
    let output = Command::new("clang")
        .args("-target bpf -O2 -Wall -c -o - -x c".split(' '))
        .arg(source.path())
        .output()
        .context("cannot run clang; install it")?;
    let messages = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "clang failed:\n{messages}");
    Ok(OBJECT.get_or_init(|| output.stdout))
}
