//! What the next program is told, apart from the sessions.
//!
//! It is JSON in a memfd, with the [stored files' version](json). A later release must read it, so a
//! field may be added with a default, but never changed. A program that cannot read it fails as the
//! stand-in, and the old one goes on.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::path::PathBuf;
use std::{env, io};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use tightwire_config::{Dataplane, Overrides};
use tightwire_device::state::json;
use tightwire_io::NicsState;
use tightwire_offload::FlowState;
use tightwire_sandbox::exec::{self, Invocation};
use tightwire_sys::Context;

use super::fallback::Attempt;
use super::{Descriptors, Fd, Memfd, Program, StandIn};
use crate::api::control_socket::Client;
use crate::daemon::control::TunnelRecord;
use crate::daemon::service::{Service, Unit};
use crate::daemon::sources::{Sources, Stopped};
use crate::daemon::supervisor::{ManagedRecord, Outcome, Supervisor};
use crate::{Failure, log};

/// Has the number of the memfd. After a failed start, a space and the next [`Attempt`] follow.
pub const VARIABLE: &str = "TIGHTWIRE_HANDOVER";

#[derive(Serialize, Deserialize)]
pub struct Handover {
    pub files: Vec<OsString>,
    /// The new program's file. The stand-in and the process run the same one, whatever is installed
    /// in between.
    pub program: Fd,
    /// A memfd, in which the stand-in leaves the files as it has checked them.
    pub snapshot: Fd,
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
    /// The old program's file and settings, to [fall back](super::fallback) on.
    pub old_program: Fd,
    #[serde(deserialize_with = "dataplane_of_any_release")]
    pub old_dataplane: Dataplane,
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

/// A [`Handover`] as it was written, and the descriptors that it refers to.
pub(super) struct Written<'a> {
    pub memfd: &'a Memfd,
    pub descriptors: &'a Descriptors,
}

/// All that a program has inherited.
pub(super) struct Received {
    pub handover: Handover,
    pub memfd: Memfd,
    pub descriptors: Descriptors,
    pub attempt: Attempt,
}

impl Handover {
    pub fn paths(&self) -> Vec<PathBuf> {
        self.files.iter().map(PathBuf::from).collect()
    }

    pub fn write(&self, descriptors: &Descriptors) -> Result<Memfd, Failure> {
        let envelope = Envelope {
            descriptors: descriptors.numbers(),
            handover: self,
        };
        let write = |memfd: Memfd| {
            memfd
                .fill(|out| json::write(out, &envelope))
                .map(|()| memfd)
        };
        let written = Memfd::new("handover").and_then(write);
        Ok(written.to("describe the tunnels to the new program")?)
    }

    pub(super) fn receive() -> Result<Received, Failure> {
        let value = env::var(VARIABLE).unwrap_or_default();
        let (number, attempt) = value.split_once(' ').unwrap_or((&value, ""));
        let read = || {
            let number = number.parse().map_err(|_| io::ErrorKind::InvalidInput)?;
            let memfd = Memfd::from(exec::inherit(number)?);
            memfd.read().map(|bytes| (memfd, bytes))
        };
        let read = read().to(format_args!("read the descriptor in {VARIABLE}"));
        let (memfd, bytes) =
            read.map_err(|it| it.with_cure("unset that variable; only a restart sets it"))?;
        let envelope: Envelope<Self> = json::parse(&bytes).map_err(|cause| {
            let cause = format_args!("cannot read the old program's description: {cause}");
            Failure::new(cause, "stop the gateway, and start it again")
        })?;
        Ok(Received {
            handover: envelope.handover,
            memfd,
            descriptors: Descriptors::import(&envelope.descriptors)?,
            attempt: serde_json::from_str(attempt).unwrap_or_default(),
        })
    }
}

impl Written<'_> {
    /// The process's next program gets `attempt`.
    pub fn for_process(&self, program: Fd, attempt: &Attempt) -> Invocation {
        let attempt = serde_json::to_string(attempt).unwrap_or_default();
        let value = format!("{} {attempt}", self.memfd.as_fd().as_raw_fd());
        self.invocation(program, &[(VARIABLE, Some(&value))])
    }

    /// The stand-in logs only errors, since the process's next program logs all else that it would.
    pub fn for_stand_in(&self, program: Fd) -> Invocation {
        let value = self.memfd.as_fd().as_raw_fd().to_string();
        let variables = [
            (VARIABLE, Some(&*value)),
            (log::VARIABLE, Some("error")),
            ("NOTIFY_SOCKET", None),
        ];
        self.invocation(program, &variables)
    }

    fn invocation(&self, program: Fd, variables: &[(&str, Option<&str>)]) -> Invocation {
        let mut numbers = self.descriptors.numbers();
        numbers.push(self.memfd.as_fd().as_raw_fd());
        let program = self.descriptors.get(program);
        Invocation::new(program.map_or(-1, |it| it.as_raw_fd()), numbers, variables)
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
            old_program: descriptors.add(Program::open(Program::RUNNING.as_ref())?)?,
            old_dataplane: supervisor.process.0.clone(),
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

/// Only the old program needs its settings, so values that this release lacks must not stop it.
fn dataplane_of_any_release<'de, D: Deserializer<'de>>(from: D) -> Result<Dataplane, D::Error> {
    Ok(serde_json::from_value(Value::deserialize(from)?).unwrap_or_default())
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
        assert_eq!(process.old_dataplane.ports, ["lan0", "wan0"]);
    }

    #[test]
    fn a_later_releases_dataplane_does_not_stop_a_downgrade() {
        let mut sample: Value = serde_json::from_slice(include_bytes!("version-1.json")).unwrap();
        *sample
            .pointer_mut("/handover/process/old_dataplane/threading")
            .unwrap() = "unknown".into();
        json::parse::<Envelope<Handover>>(sample.to_string().as_bytes()).unwrap();
    }
}
