//! The control thread's part in a [restart](crate::daemon::restart): it passes the sessions from the
//! process that forwards to the one that is prepared.
//!
//! Forwarding pauses from [`Control::hand_over`] until [`Control::take_over`] has resumed. Packets wait
//! in the TUN devices and UDP sockets meanwhile, which both processes have open.

use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tightwire_device::handover::{self, Outline, Sessions};
use tightwire_device::has_file;
use tightwire_io::{KernelPaths, NicsState};
use tightwire_offload::FlowState;
use tightwire_protocol::KeyBytes;
use tightwire_sys::clock;

use super::totals::Totals;
use super::{Control, Tunnel, TunnelRecord};
use crate::Failure;
use crate::daemon::restart::{Channel, Descriptors, Fd};

/// The longest wait for the lanes to finish the packets that they have.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);
const DRAIN_POLL: Duration = Duration::from_micros(200);

#[derive(Serialize, Deserialize)]
struct TunnelSessions {
    name: String,
    sessions: Sessions,
    totals: Totals<KeyBytes>,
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
        let mut all = self.suspend();
        let bytes = handover::encode(&all);
        let answer = channel.pass_sessions(&bytes);
        self.has_handed_over = answer.is_ok();
        if answer.is_err() {
            all.iter_mut().for_each(|it| it.sessions.forget_keys());
            self.resume(all);
        }
        answer
    }

    /// Undoes [`Self::record`] and [`Self::close_ports`].
    pub fn cancel_restart(&mut self, flows: Vec<FlowState>) {
        if std::mem::take(&mut self.shared.is_restarting) {
            self.import_flows(flows);
            self.open_ports();
        }
    }

    fn suspend(&mut self) -> Vec<TunnelSessions> {
        for tunnel in &mut self.tunnels {
            tunnel.device.suspend();
            tunnel.sockets.set_paused(true, tunnel.id(), &self.shared);
        }
        let counts = self.drain_lanes();
        let mut transports = Vec::from_iter(self.tunnels.iter().map(|_| Vec::new()));
        for (id, transport) in self.shared.lanes.detach_transports().wait() {
            if let Some(index) = self.tunnels.iter().position(|it| it.id() == id.tunnel) {
                transports[index].push((id.peer, transport));
            }
        }
        let now = clock::now();
        while let Some(report) = self.shared.lanes.poll_report() {
            self.handle_report(now, report);
        }
        let export = |(tunnel, transports): (&mut Tunnel, Vec<_>)| {
            let sessions = tunnel.device.export(now, transports.into_iter());
            let read = |counts| Totals::of(tunnel, counts, &self.shared.router).ok();
            let totals = counts.as_ref().and_then(read).unwrap_or_default();
            TunnelSessions {
                name: tunnel.device.name().into(),
                sessions,
                totals: totals.export(&tunnel.device),
            }
        };
        self.tunnels
            .iter_mut()
            .zip(transports)
            .map(export)
            .collect()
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

    /// Forwards with the sessions that the old process has sent. If there are none, or none that this
    /// program can read, it calls the peers as after a crash, and returns a warning.
    ///
    /// A process that `stays` gives each of its lanes a TUN queue and a socket, as a start would.
    pub fn take_over(&mut self, sent: Result<Vec<u8>, String>, stays: bool) -> Option<String> {
        let received = sent.and_then(|bytes| handover::decode::<Vec<TunnelSessions>>(&bytes));
        let warning = received.as_ref().err().map(|cause| {
            format!("cannot take up the sessions: {cause}; the peers are called as after a crash")
        });
        let mut all = received.unwrap_or_default();
        let (counts, count) = (self.gather().ok(), self.tunnels.len());
        for tunnel in &mut self.tunnels {
            let (device, threads) = (&tunnel.device, self.layout.threads);
            if stays {
                let readers = KernelPaths::readers(threads, count, device.peers().count());
                (tunnel
                    .sockets
                    .grow(device.name(), device.identity().mark, readers))
                .unwrap_or_else(|error| tracing::warn!("{}", error.to_line()));
            }
            if let Some(sent) = all.iter_mut().find(|it| it.name == device.name()) {
                let read = |counts| Totals::of(tunnel, counts, &self.shared.router).ok();
                let own = counts.as_ref().and_then(read).unwrap_or_default();
                tunnel.earlier = Totals::import(std::mem::take(&mut sent.totals), &own, device);
            }
        }
        self.resume(all);
        warning
    }

    /// The flows are offloaded again when the ports open.
    pub fn import_flows(&mut self, flows: Vec<FlowState>) {
        if let Some(offload) = self.shared.router.offload() {
            offload.import(flows);
        }
    }

    fn resume(&mut self, mut all: Vec<TunnelSessions>) {
        for tunnel in &mut self.tunnels {
            let sent = all.iter_mut().find(|it| it.name == tunnel.device.name());
            let sessions = sent.map(|it| std::mem::take(&mut it.sessions));
            tunnel.device.set_wall_clock(clock::now(), clock::wall());
            (tunnel.device).resume(clock::now(), sessions.unwrap_or_default());
            tunnel.run_actions(&mut self.shared);
        }
        // A packet may be relayed from one tunnel to another, so all have their keys first.
        for tunnel in &mut self.tunnels {
            tunnel.sockets.set_paused(false, tunnel.id(), &self.shared);
        }
    }
}
