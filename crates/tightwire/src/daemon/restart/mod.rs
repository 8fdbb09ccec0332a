//! Replaces the running program while its tunnels go on.
//!
//! The process keeps its ID by calling `execve`, which systemd and a container's first process need.
//! A program takes too long to start for traffic to wait, so a child, the stand-in, forwards meanwhile.
//! The stand-in is the new program too, and so its start is the check of that program and the files.
//!
//! ```text
//! process:   old program --1----------2--3 execve: new program --------4--5------>
//! stand-in:                `-prepares-2---------forwards---------------4--'
//! ```
//!
//! 1. The stand-in inherits the TUN devices and UDP sockets, reads the [`Handover`] and the files, and
//!    prepares its peers and routes. If it fails, nothing has changed.
//! 2. The old program closes its ports, and passes the sessions over the [`Channel`].
//! 3. The new program inherits the same and the [`ProcessRecord`], and prepares too. It swaps its XDP
//!    program into the old links, and binds the queues. If it fails, it [falls back](fallback).
//! 4. The stand-in passes the sessions on.
//! 5. The new program ends the stand-in, opens its ports, and answers the client.
//!
//! Keys leave their lanes before they are sent, and their sender never uses them again. Only the
//! receiver has them then, since a socket gives its bytes once. Whoever is left without them calls
//! the peers.

mod channel;
mod descriptors;
mod fallback;
mod handover;
mod memfd;
mod program;
mod stand_in;
mod successor;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

pub use channel::Channel;
pub use descriptors::{Descriptors, Fd};
pub use fallback::Programs;
pub use handover::{Handover, ProcessRecord, VARIABLE};
pub use memfd::Memfd;
pub use program::Program;
pub use stand_in::StandIn;
use tightwire_config::{self as config, Config, Dataplane, Overrides, Snapshot};
use tightwire_dataplane::TunnelId;
use tightwire_io::NicsState;
use tightwire_sandbox::secrets;

use super::control::{Channels, Control, Resolver, Tunnel, TunnelRecord};
use super::layout::Layout;
use super::start::Ports;
use super::supervisor::{ManagedTunnel, memory};
use crate::Failure;

/// Whether an earlier program has started this one, to take over from it.
pub fn is_restarting() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

/// Takes over as the stand-in, or as the process's new program.
pub fn resume(overrides: Overrides) -> Result<(), Failure> {
    let mut received = secrets::with_stack_wipe(Handover::receive)?;
    match received.handover.process.take() {
        None => stand_in::run(received, &overrides),
        Some(process) => successor::run(received, process, overrides),
    }
}

/// Far more than a program needs to read its files, load the XDP program and set up this many peers.
pub fn time_to_prepare(peers: usize) -> Duration {
    Duration::from_secs(45) + Duration::from_micros(200) * peers as u32
}

/// The files as the stand-in has checked them. The snapshot is empty if the stand-in is of a release
/// with another format, and the files are then read again.
pub fn read_snapshot(memfd: &Memfd) -> Snapshot {
    let bytes = memfd.read().unwrap_or_default();
    tightwire_device::handover::decode(&bytes).unwrap_or_default()
}

/// Reads the files. Returns the process's settings, and the tunnels that are handed over.
fn load(
    handover: &Handover,
    overrides: &Overrides,
    snapshot: &Snapshot,
) -> Result<(Config, Vec<ManagedTunnel>), Failure> {
    secrets::with_stack_wipe(|| {
        let (paths, memory) = (handover.paths(), memory::free());
        let mut config = config::load_through(&paths, overrides, memory, Some(snapshot))?;
        let files = Vec::from_iter(config.tunnels.drain(..).map(Arc::new));
        let records = handover.tunnels.iter().zip((0..).map(TunnelId));
        let tunnels = records.map(|((record, _), id)| record.tunnel(id, &files));
        Ok((config, tunnels.collect::<Result<_, _>>()?))
    })
}

/// Builds a gateway that is ready to take the sessions, and that reads no packet until it has.
fn prepare<'a>(
    tunnels: impl Iterator<Item = (&'a ManagedTunnel, TunnelRecord)>,
    (dataplane, layout): (&Dataplane, Layout),
    nics: NicsState<OwnedFd>,
    descriptors: &mut Descriptors,
    channels: Channels,
) -> Result<Control, Failure> {
    let inherited = tunnels.map(|(managed, record)| Tunnel::inherit(managed, record, descriptors));
    let (tunnels, outlines) = inherited.collect::<Result<_, _>>()?;
    let ports = Ports::open(dataplane, &layout, &channels, Some(nics))?;
    let resolver = Resolver::new(Arc::clone(&channels.waker));
    let mut control = ports.connect(tunnels, resolver, layout, channels)?;
    control.prepare(outlines)?;
    Ok(control)
}
