//! The control thread's part in a [restart](crate::daemon::restart): it passes the sessions from the
//! process that forwards to the one that is prepared.
//!
//! Forwarding pauses from [`Control::hand_over`] until [`Control::take_over`] has resumed. Packets wait
//! in the TUN devices and UDP sockets meanwhile, which both processes have open. The sessions pass in
//! parts, so that one process imports while the other still exports.

use std::time::{Duration, Instant};
use std::{iter, mem, thread};

use serde::{Deserialize, Serialize};
use tightwire_device::handover::{self, Outline, Sessions};
use tightwire_device::has_file;
use tightwire_io::{KernelPaths, NicsState};
use tightwire_offload::FlowState;
use tightwire_protocol::KeyBytes;
use tightwire_sandbox::threads::watchdog;
use tightwire_sys::clock;

use super::totals::Totals;
use super::{Control, Tunnel, TunnelRecord};
use crate::Failure;
use crate::daemon::restart::{Channel, Descriptors, Fd, time_to_prepare};

/// The longest wait for the lanes to finish the packets that they have.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);
const DRAIN_POLL: Duration = Duration::from_micros(200);
/// A part stays within the CPU's cache, and is too small for its buffers to need fresh pages.
const PEERS_PER_PART: usize = 128;

/// One message of the channel.
#[derive(Serialize, Deserialize)]
struct Part {
    tunnel: String,
    sessions: Sessions,
    /// Only a tunnel's last part has these.
    totals: Option<Totals<KeyBytes>>,
}

// The old process, in the order of the steps.
impl Control {
    /// From now on `wg` can change nothing, until the restart is cancelled.
    pub fn record(&mut self, descriptors: &mut Descriptors) -> Result<Vec<TunnelRecord>, Failure> {
        if !self.shared.router.fast_path().is_open {
            let cause = "wg-quick is still setting the tunnel up";
            return Err(Failure::new(cause, "try again in a moment"));
        }
        self.shared.is_restarting = true;
        let records = self.tunnels.iter_mut().map(|tunnel| {
            tunnel.follow_device(&mut self.shared);
            // No process saves the state until the restart is over, and one of them may be killed.
            if has_file(&tunnel.device.file().settings) {
                tunnel.save_state();
            }
            let outline = tunnel.device.outline(clock::now(), clock::wall());
            tunnel.record(outline, descriptors)
        });
        records.collect()
    }

    /// Leaves all traffic to the kernel path. Returns the flows that were offloaded.
    pub fn close_ports(&mut self) -> Vec<FlowState> {
        let flows = self.shared.router.offload().map(|it| it.export());
        (self.monitor).close_ports(&mut self.tunnels, &mut self.shared);
        self.shared.router.offload().inspect(|it| it.stop());
        flows.unwrap_or_default()
    }

    /// Returns `None` while the NICs are being bound.
    pub fn record_nics(
        &mut self,
        descriptors: &mut Descriptors,
    ) -> Result<Option<NicsState<Fd>>, Failure> {
        let queues = self.gather()?.queues;
        let nics = self.shared.router.fast_path_mut().export(&queues);
        (nics.map(|it| it.map_links(|link| descriptors.add(link)))).transpose()
    }

    /// Gives the sessions to the process at the other end, and returns its warning. The control thread
    /// then stops for good.
    ///
    /// After a failure this process goes on. It never uses the keys again, because the other process
    /// may have, and so it calls the peers.
    pub fn hand_over(&mut self, channel: &Channel) -> Result<Option<String>, Failure> {
        let (mut sent, mut outcome) = (Vec::new(), Ok(()));
        self.export(|part| {
            let bytes = handover::encode(&part);
            if outcome.is_ok() {
                outcome = channel.send_sessions(&bytes);
            }
            sent.push(bytes);
        });
        let answer = outcome.and_then(|()| channel.finish_sessions());
        self.has_handed_over = answer.is_ok();
        if answer.is_err() {
            let parts = sent.iter().filter_map(|it| handover::decode(it).ok());
            let last_parts = self.import(parts.map(|mut part: Part| {
                part.sessions.forget_keys();
                part
            }));
            self.resume(last_parts);
        }
        self.finish_handover();
        answer
    }

    /// Undoes [`Self::record`] and [`Self::close_ports`].
    pub fn cancel_restart(&mut self, flows: Vec<FlowState>) {
        if mem::take(&mut self.shared.is_restarting) {
            self.import_flows(flows);
            self.open_ports();
        }
    }

    /// No lane has a key any more when `send` gets the first part.
    fn export(&mut self, mut send: impl FnMut(Part)) {
        for tunnel in &mut self.tunnels {
            tunnel.device.suspend();
            tunnel.sockets.set_paused(true, tunnel.id(), &self.shared);
        }
        let counts = self.drain_lanes();
        let mut transports = self.shared.lanes.detach_transports().wait().peekable();
        let now = clock::now();
        while let Some(report) = self.shared.lanes.poll_report() {
            self.handle_report(now, report);
        }
        let part = |tunnel: &Tunnel, sessions, totals| Part {
            tunnel: tunnel.device.name().into(),
            sessions,
            totals,
        };
        while let Some(id) = transports.peek().map(|it| it.0.tunnel) {
            watchdog::note_progress();
            let run = iter::from_fn(|| transports.next_if(|it| it.0.tunnel == id));
            let run = run.take(PEERS_PER_PART).map(|(id, it)| (id.peer, it));
            match super::find(&mut self.tunnels, id) {
                Some(tunnel) => {
                    let sessions = tunnel.device.export(now, run);
                    send(part(tunnel, sessions, None));
                }
                None => run.for_each(drop),
            }
        }
        for tunnel in &mut self.tunnels {
            let read = |counts| Totals::of(tunnel, counts, &self.shared.router).ok();
            let totals = counts.as_ref().and_then(read).unwrap_or_default();
            let sessions = tunnel.device.export(now, iter::empty());
            send(part(tunnel, sessions, Some(totals.export(&tunnel.device))));
        }
    }

    /// Waits until the lanes hold no packet, and returns their counters. A packet that changes lanes
    /// may escape one count of the frames, so two must agree.
    fn drain_lanes(&mut self) -> Option<tightwire_dataplane::Status> {
        let (deadline, mut was_empty) = (Instant::now() + DRAIN_TIMEOUT, false);
        loop {
            let counts = self.gather().ok()?;
            let is_empty = counts.frames.held() == 0;
            if is_empty && was_empty || Instant::now() >= deadline {
                return Some(counts);
            }
            if !is_empty {
                thread::sleep(DRAIN_POLL);
            }
            was_empty = is_empty;
        }
    }
}

/// What a new process does if the old one ends or hangs before it has sent all sessions.
#[derive(Clone, Copy, PartialEq)]
pub enum Absent {
    /// For the stand-in, whose parent is dead or goes on by itself.
    GiveUp,
    CallPeers,
}

// The new process.
impl Control {
    /// Returns once the lanes have their peers and routes. `outlines` has one for each tunnel.
    pub fn prepare(&mut self, outlines: Vec<Outline>) -> Result<(), Failure> {
        for (tunnel, outline) in self.tunnels.iter_mut().zip(outlines) {
            tunnel.prepare(outline, &mut self.shared);
        }
        (self.monitor).rebuild(clock::now(), &mut self.tunnels, &mut self.shared)?;
        self.rebuild_poll_set();
        self.gather().map(drop)
    }

    /// Gives each lane a TUN queue and a socket, as a start would. The old process does not read those,
    /// so [`Self::take_over`] must follow at once.
    pub fn add_readers(&mut self) {
        let (threads, count) = (self.layout.threads, self.tunnels.len());
        // Linux attaches a new queue only to a device of this namespace, by its name.
        let here = self
            .tunnels
            .iter_mut()
            .filter(|it| !it.interface.is_moved());
        for Tunnel {
            device, sockets, ..
        } in here
        {
            let readers = KernelPaths::readers(threads, count, device.peers().count());
            let grown = sockets.grow(device.name(), device.identity().mark, readers);
            grown.unwrap_or_else(|error| tracing::warn!("{}", error.to_line()));
        }
    }

    /// Asks the old process for its sessions, and forwards with them.
    ///
    /// The active peers whose sessions do not arrive, or cannot be read, are called as after a crash,
    /// and the result is a warning. But if the old process [has gone](Absent), this may fail instead.
    pub fn take_over(
        &mut self,
        channel: &Channel,
        absent: Absent,
    ) -> Result<Option<String>, String> {
        // A lane may have staged packets to send as soon as it has their keys.
        for tunnel in &mut self.tunnels {
            tunnel.sockets.set_paused(true, tunnel.id(), &self.shared);
        }
        let (mut broken, mut unreadable) = (None, None);
        let messages = channel.ask_for_sessions(time_to_prepare(self.count_peers()));
        let messages = messages.map_while(|it| it.map_err(|cause| broken = Some(cause)).ok());
        let read = |bytes: Vec<u8>| handover::decode(&bytes).map_err(|it| unreadable = Some(it));
        let mut last_parts = self.import(messages.flat_map(read));
        if let Some(cause) = broken.take_if(|_| absent == Absent::GiveUp) {
            return Err(cause);
        }
        let counts = self.gather().ok();
        for tunnel in &mut self.tunnels {
            let last = (last_parts.iter_mut()).find(|it| it.tunnel == tunnel.device.name());
            if let Some(totals) = last.and_then(|it| it.totals.take()) {
                let read = |counts| Totals::of(tunnel, counts, &self.shared.router).ok();
                let own = counts.as_ref().and_then(read).unwrap_or_default();
                tunnel.earlier = Totals::import(totals, &own, &tunnel.device);
            }
        }
        self.resume(last_parts);
        self.finish_handover();
        Ok(broken.or(unreadable).map(|cause| {
            format!("cannot take up the sessions: {cause}; the peers are called as after a crash")
        }))
    }

    /// The flows are offloaded again when the ports open.
    pub fn import_flows(&mut self, flows: Vec<FlowState>) {
        if let Some(offload) = self.shared.router.offload() {
            offload.import(flows);
        }
    }

    /// Gives the lanes the sessions. Returns each tunnel's last part, which is for [`Self::resume`].
    fn import(&mut self, parts: impl Iterator<Item = Part>) -> Vec<Part> {
        let mut last_parts = Vec::new();
        for part in parts {
            watchdog::note_progress();
            let mut tunnels = self.tunnels.iter_mut();
            match tunnels.find(|it| it.device.name() == part.tunnel) {
                Some(_) if part.totals.is_some() => last_parts.push(part),
                Some(tunnel) => {
                    tunnel.device.import(clock::now(), part.sessions);
                    tunnel.run_actions(&mut self.shared);
                }
                None => {}
            }
        }
        last_parts
    }

    fn resume(&mut self, mut last_parts: Vec<Part>) {
        for tunnel in &mut self.tunnels {
            let last = (last_parts.iter_mut()).find(|it| it.tunnel == tunnel.device.name());
            let sessions = last.map(|it| mem::take(&mut it.sessions));
            tunnel.device.set_wall_clock(clock::now(), clock::wall());
            (tunnel.device).resume(clock::now(), sessions.unwrap_or_default());
            tunnel.run_actions(&mut self.shared);
        }
        // A packet may be relayed from one tunnel to another, so all have their keys first.
        for tunnel in &mut self.tunnels {
            tunnel.sockets.set_paused(false, tunnel.id(), &self.shared);
        }
    }

    fn finish_handover(&mut self) {
        (self.tunnels.iter_mut()).for_each(|it| it.device.finish_handover());
    }
}
