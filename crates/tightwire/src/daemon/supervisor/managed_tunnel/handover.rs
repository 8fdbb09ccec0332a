//! Passes a tunnel's name, the record of its hooks and its command sockets to the next program.

use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tightwire_config::{self as config, Dns};
use tightwire_dataplane::TunnelId;
use tightwire_device::{blank_tunnel, has_file};

use super::{Claim, Hooks, Leftovers, ManagedTunnel, PreUpSettings, StateAfterStop};
use crate::Failure;
use crate::daemon::restart::{Descriptors, Fd};
use crate::daemon::server::ControlServer;

/// A part of [`Handover`](crate::daemon::restart::Handover).
#[derive(Serialize, Deserialize)]
pub struct ManagedRecord {
    name: String,
    has_file: bool,
    /// A tunnel without a file loses its device in a crash.
    #[serde(default)]
    is_transient: bool,
    hooks: Option<Hooks>,
    /// The name servers and search domains that resolvconf has been given.
    dns: (Vec<IpAddr>, Vec<String>),
    /// Present if a reload is starting the tunnel, whose PostUp hooks have yet to run.
    starting: Option<Leftovers>,
    commands: Option<Fd>,
    uapi: Option<Fd>,
}

impl ManagedRecord {
    pub fn is_starting(&self) -> bool {
        self.starting.is_some()
    }

    /// The tunnel with its settings from `files`, and without its sockets.
    pub fn tunnel(
        &self,
        id: TunnelId,
        files: &[Arc<config::Tunnel>],
    ) -> Result<ManagedTunnel, Failure> {
        let file = match files.iter().find(|it| it.name == self.name) {
            _ if !self.has_file => Arc::new(config::Tunnel {
                leak_guard: !self.is_transient,
                ..blank_tunnel(&self.name)
            }),
            Some(file) => Arc::clone(file),
            None => {
                return Err(Failure::new(
                    format_args!("no file has a tunnel named {} any more", self.name),
                    "run `tightwire reload` without a name first, which stops that tunnel",
                ));
            }
        };
        let saved = (self.hooks.as_ref()).and_then(|it| it.pre_up_settings.clone());
        let settings = PreUpSettings::from_saved(saved);
        let mut tunnel = ManagedTunnel::new(id, settings.complete(&file), None);
        (tunnel.pre_up_settings, tunnel.hooks) = (settings, self.hooks.clone());
        tunnel.leftovers = self.starting.unwrap_or(Leftovers::Everything);
        if tunnel.leftovers == Leftovers::Nothing {
            tunnel.state_after_stop = StateAfterStop::Remove;
        }
        Ok(tunnel)
    }

    /// Gives the tunnel its sockets, and serves its commands.
    pub fn serve(
        &self,
        tunnel: &mut ManagedTunnel,
        server: &Arc<ControlServer>,
        descriptors: &mut Descriptors,
    ) -> Result<(), Failure> {
        if let Some(socket) = self.commands {
            let claim = Claim::inherit(&self.name, descriptors.take(socket)?);
            tunnel.claim = Some(server.serve_claim(tunnel.id, &self.name, claim)?);
        }
        if let Some(socket) = self.uapi {
            tunnel.uapi = Some(Claim::inherit_uapi(&self.name, descriptors.take(socket)?));
        }
        Ok(())
    }

    pub fn dns(self) -> Dns {
        let (servers, search) = self.dns;
        Dns { servers, search }
    }
}

impl ManagedTunnel {
    pub fn own_sockets(&mut self) {
        (self.claim.iter_mut().chain(&mut self.uapi)).for_each(Claim::own);
    }

    pub fn record(
        &self,
        is_starting: bool,
        descriptors: &mut Descriptors,
    ) -> Result<ManagedRecord, Failure> {
        let mut add =
            |claim: &Option<Claim>| claim.as_ref().map(|it| descriptors.add(it)).transpose();
        let Dns { servers, search } = self.file.dns.clone();
        Ok(ManagedRecord {
            name: self.file.name.clone(),
            has_file: has_file(&self.file),
            is_transient: !self.file.leak_guard,
            hooks: self.hooks.clone(),
            dns: (servers, search),
            starting: is_starting.then_some(self.leftovers),
            commands: add(&self.claim)?,
            uapi: add(&self.uapi)?,
        })
    }
}
