//! Passes a tunnel's TUN device, sockets and settings to the next program.

use std::collections::HashSet;
use std::fs::File;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tightwire_device::handover::Outline;
use tightwire_device::{Change, has_file};
use tightwire_host::Tun;
use tightwire_host::netlink::Netlink;
use tightwire_host::provision::{self, MovedDevice, Plan};
use tightwire_io::udp::Listener;
use tightwire_sandbox::secrets::with_stack_wipe;
use tightwire_sys::{Context, clock};

use super::{Interface, Shared, Tunnel};
use crate::Failure;
use crate::daemon::restart::{Descriptors, Fd};
use crate::daemon::supervisor::ManagedTunnel;

/// A part of [`Handover`](crate::daemon::restart::Handover).
#[derive(Serialize, Deserialize)]
pub struct TunnelRecord {
    ifindex: u32,
    #[serde(default)]
    moved: Option<MovedDevice>,
    mtu: u16,
    mark: Option<u32>,
    plan: Plan,
    tun_queues: Vec<Fd>,
    tun_writer: Fd,
    has_offloads: bool,
    control_sockets: Vec<Fd>,
    lane_sockets: Vec<Fd>,
    outline: Outline,
}

impl Tunnel {
    pub fn record(
        &self,
        outline: Outline,
        descriptors: &mut Descriptors,
    ) -> Result<TunnelRecord, Failure> {
        let (tun, [control, lanes]) = (self.sockets.tun(), self.sockets.udp());
        Ok(TunnelRecord {
            ifindex: self.interface.index,
            moved: self.interface.moved_device(),
            mtu: self.interface.mtu,
            mark: self.device.identity().mark,
            plan: self.interface.plan(&self.device),
            tun_queues: descriptors.add_all(&tun.queues)?,
            tun_writer: descriptors.add(&tun.writer)?,
            has_offloads: tun.has_offloads,
            control_sockets: descriptors.add_all(control.iter())?,
            lane_sockets: descriptors.add_all(lanes.iter())?,
            outline,
        })
    }

    /// Changes nothing on the host. The tunnel has no key or peers until it is
    /// [prepared](Self::prepare) with the outline.
    pub fn inherit(
        managed: &ManagedTunnel,
        record: TunnelRecord,
        descriptors: &mut Descriptors,
    ) -> Result<(Self, Outline), Failure> {
        let file = &managed.file;
        let queues = descriptors.take_all(record.tun_queues)?;
        let tun = Tun {
            queues: queues.into_iter().map(File::from).collect(),
            writer: descriptors.take(record.tun_writer)?.into(),
            has_offloads: record.has_offloads,
        };
        let control = descriptors.take_all(record.control_sockets)?;
        let listener = Listener::inherit(control, descriptors.take_all(record.lane_sockets)?);
        let listener = listener.to(format_args!("take over the sockets of {}", file.name))?;
        let socket_edits = (!record.outline.has_socket_settings_of(file)).then(|| Change {
            listen_port: file.listen_port,
            mark: file.mark().or(record.plan.mark.and(Some(0))),
            ..Change::default()
        });
        let place = (record.ifindex, record.moved);
        let interface = Interface::inherit(managed, place, record.mtu, record.plan);
        let mut tunnel = Self::new(managed, interface, tun, listener, record.mark)?;
        tunnel.socket_edits = socket_edits;
        Ok((tunnel, record.outline))
    }

    /// Gives the lanes the peers and their paths, but not yet the TUN device or the sockets.
    pub fn prepare(&mut self, outline: Outline, shared: &mut Shared) {
        let id = self.id();
        with_stack_wipe(|| (self.device).prepare(clock::now(), outline, || shared.new_peer_id(id)));
        self.run_actions(shared);
    }

    /// Fails if Linux would refuse the edits that the file has had since the old program read it.
    /// `all` are the process's tunnels.
    pub fn check_edits(&self, all: &[Self]) -> Result<(), Failure> {
        let file = &self.device.file().settings;
        if let Some(port) = (self.socket_edits.as_ref()).and_then(|it| self.device.port_to_bind(it))
        {
            self.sockets.bind(port, None)?;
        }
        if self.interface.is_outdated() && !self.interface.is_moved() {
            // No two files have the same route, so another tunnel that has one is about to give it up.
            let edited = all.iter().filter(|it| it.interface.is_outdated());
            let ours: HashSet<_> =
                (edited.flat_map(|it| it.interface.plan(&it.device).routes)).collect();
            let new = file.routes().filter(|route| !ours.contains(route));
            provision::check_routes(&mut Netlink::open()?, &file.name, new, file.multipath)?;
        }
        Ok(())
    }

    /// For the program that stays: makes the host and the sockets follow those edits. After a failure
    /// it may be called again.
    pub fn settle(&mut self, shared: &mut Shared) -> Result<(), Failure> {
        let file = Arc::clone(&self.device.file().settings);
        if has_file(&file) {
            self.device.enable_saving();
        }
        (self.sockets).set_transparent(!file.source_addresses.is_empty());
        self.sockets
            .replace_inherited_sampling(shared.router.udp_filter());
        if self.socket_edits.is_none() && !self.interface.is_outdated() {
            return Ok(());
        }
        let edits = self.socket_edits.as_ref();
        let change = Change {
            listen_port: edits.and_then(|it| it.listen_port),
            mark: edits.and_then(|it| it.mark),
            ..Change::default()
        };
        let listener = self.change_host(&change, &file, false)?;
        self.socket_edits = None;
        let (id, port) = (self.id(), listener.as_ref().map(|it| it.port));
        (self.device).apply(clock::now(), change, port, || shared.new_peer_id(id));
        self.finish_change(listener, shared);
        Ok(())
    }
}
