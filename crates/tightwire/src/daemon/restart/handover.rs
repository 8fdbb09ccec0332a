//! What the next program is told, apart from the sessions.
//!
//! It is JSON in a memfd, with the [stored files' version](json). A later release must read it, so a
//! field may be added with a default, but never changed. A program that cannot read it fails as the
//! stand-in, and the old one goes on.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::path::PathBuf;
use std::process::Command;

use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use tightwire_config::Overrides;
use tightwire_device::state::json;
use tightwire_io::NicsState;
use tightwire_offload::FlowState;
use tightwire_sandbox::exec;
use tightwire_sys::Context;

use super::{Descriptors, Fd, StandIn};
use crate::Failure;
use crate::api::control_socket::Client;
use crate::daemon::control::TunnelRecord;
use crate::daemon::service::{Service, Unit};
use crate::daemon::sources::{Sources, Stopped};
use crate::daemon::supervisor::{ManagedRecord, Outcome, Supervisor};

/// Has the number of the memfd.
pub const VARIABLE: &str = "TIGHTWIRE_HANDOVER";

#[derive(Serialize, Deserialize)]
pub struct Handover {
    pub files: Vec<OsString>,
    pub has_xdp_program: bool,
    /// The address of the old program's metrics.
    pub metrics: Option<SocketAddr>,
    pub tunnels: Vec<(ManagedRecord, TunnelRecord)>,
    /// The stand-in gets none.
    pub process: Option<ProcessRecord>,
}

/// What only the process's new program needs.
#[derive(Serialize, Deserialize)]
pub struct ProcessRecord {
    /// Where the program is installed.
    pub program: OsString,
    /// The stand-in's process ID, and the channel to it.
    pub stand_in: (i32, Fd),
    pub client: Option<Fd>,
    pub outcome: Outcome,
    pub metrics: Option<Fd>,
    pub nics: NicsState<Fd>,
    pub flows: Vec<FlowState>,
    unit: Option<Unit>,
    leases: BTreeMap<String, Fd>,
    stopped: BTreeMap<String, Stopped>,
}

#[derive(Serialize, Deserialize)]
struct Envelope<H> {
    /// The numbers that the [`Fd`]s stand for.
    descriptors: Vec<RawFd>,
    handover: H,
}

impl Handover {
    pub fn paths(&self) -> Vec<PathBuf> {
        self.files.iter().map(PathBuf::from).collect()
    }

    /// Makes the command inherit all this. The file must stay open until the command has started.
    pub(super) fn send(
        &self,
        descriptors: &Descriptors,
        to: &mut Command,
    ) -> Result<File, Failure> {
        let envelope = Envelope {
            descriptors: descriptors.export()?,
            handover: self,
        };
        let write = || {
            let mut out =
                BufWriter::new(File::from(memfd_create("handover", MemfdFlags::empty())?));
            json::write(&mut out, &envelope)?;
            let mut file = out.into_inner()?;
            file.rewind().map(|()| file)
        };
        let file = write().to("describe the tunnels to the new program")?;
        to.env(VARIABLE, file.as_raw_fd().to_string());
        Ok(file)
    }

    pub(super) fn receive() -> Result<(Self, Descriptors), Failure> {
        let read = || {
            let number = std::env::var(VARIABLE).ok().and_then(|it| it.parse().ok());
            let mut file = File::from(exec::inherit(number.ok_or(io::ErrorKind::InvalidInput)?)?);
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes).map(|_| bytes)
        };
        let bytes = read().to(format_args!("read the descriptor in {VARIABLE}"));
        let bytes =
            bytes.map_err(|it| it.with_cure("unset that variable; only a restart sets it"))?;
        let envelope: Envelope<Self> = json::parse(&bytes).map_err(|cause| {
            let cause = format_args!("cannot read the old program's description: {cause}");
            Failure::new(cause, "stop the gateway, and start it again")
        })?;
        Ok((
            envelope.handover,
            Descriptors::import(&envelope.descriptors)?,
        ))
    }
}

impl ProcessRecord {
    /// The record has no NICs or flows yet.
    pub fn new(
        supervisor: &Supervisor,
        stand_in: &StandIn,
        client: Option<&Client>,
        outcome: Outcome,
        descriptors: &mut Descriptors,
    ) -> Result<Self, Failure> {
        let service = supervisor.sources.service.as_ref();
        let mut leases = BTreeMap::new();
        for (what, file) in service.iter().flat_map(|it| it.leases.needed()) {
            leases.insert(what.clone(), descriptors.add(file)?);
        }
        let metrics = supervisor.metrics.as_ref();
        Ok(Self {
            program: supervisor.program.installed().into(),
            stand_in: (stand_in.id(), descriptors.add(stand_in.channel())?),
            client: client.map(|it| descriptors.add(it.stream())).transpose()?,
            outcome,
            metrics: metrics.map(|it| descriptors.add(it)).transpose()?,
            nics: NicsState::default(),
            flows: Vec::new(),
            unit: service.map(|it| it.unit.clone()),
            leases,
            stopped: supervisor.sources.stopped.clone(),
        })
    }

    pub(super) fn sources(
        &self,
        files: Vec<PathBuf>,
        overrides: Overrides,
        descriptors: &mut Descriptors,
    ) -> Result<Sources, Failure> {
        let mut service = self.unit.clone().map(Service::new);
        if let Some(Service { leases, .. }) = &mut service {
            for (what, &file) in &self.leases {
                leases.inherit(what.clone(), descriptors.take(file)?.into());
            }
        }
        Ok(Sources {
            service,
            stopped: self.stopped.clone(),
            ..Sources::of_files(files, overrides)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read() {
        let sample = include_bytes!("version-1.json");
        let Envelope::<Handover> { handover, .. } = json::parse(sample).unwrap();
        let process = handover.process.unwrap();
        assert_eq!(
            (handover.tunnels.len(), process.nics.attached.len()),
            (1, 2)
        );
        assert!(!process.flows.is_empty());
    }
}
