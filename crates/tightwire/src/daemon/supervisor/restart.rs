//! The supervisor's part in a [restart](crate::daemon::restart): the old program's steps up to
//! `execve`, and the new program's last ones.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{mem, thread};

use signal_hook::low_level::raise;
use tightwire_config::{self as config, Dns};
use tightwire_dataplane::TunnelId;
use tightwire_device::handover::Outline;
use tightwire_io::NicsState;
use tightwire_io::udp::Listener;
use tightwire_offload::FlowState;
use tightwire_sandbox::secrets;
use tightwire_sys::{Context, EventFd};

use super::reload::guard_moving_prefixes;
use super::{ManagedTunnel, Operation, Outcome, Request, StopReason, Supervisor, memory};
use crate::Failure;
use crate::api::control_socket::{self, Client};
use crate::api::gate::{self, Closed};
use crate::daemon::control::{Control, Resolver, Tunnel};
use crate::daemon::restart::{
    Channel, Descriptors, Fd, Handover, Memfd, ProcessRecord, Program, Programs, StandIn,
    read_snapshot, time_to_prepare,
};
use crate::daemon::server::ControlServer;
use crate::daemon::{advice, hooks, systemd};
use crate::failure::in_any_order;

/// The time for the lanes to take the last frames that the XDP program has given them.
const LAST_FRAMES: Duration = Duration::from_millis(10);
const SIGNALS_POLL: Duration = Duration::from_millis(1);
const BINDING_POLL: Duration = Duration::from_millis(20);
const SHORTAGE_PAUSE: Duration = Duration::from_secs(1);
/// Far less than the stand-in waits for the sessions.
const BINDING_TIMEOUT: Duration = Duration::from_secs(15);
/// The ID of a new tunnel in the old program, where no lane has it.
const NO_ID: TunnelId = TunnelId(u16::MAX);

/// A new file's tunnel. The old program runs its PreUp hooks and sets up the host, so that a failure
/// there concerns no other tunnel. The new program runs it.
pub struct NewTunnel {
    managed: ManagedTunnel,
    tunnel: Tunnel,
    outline: Outline,
}

/// What the new program has left to do, once it forwards on the kernel path.
pub struct Arrival {
    pub stand_in: StandIn,
    pub gates: [Closed; 2],
    /// For each tunnel: the DNS settings that are in force, or `None` if it is starting.
    pub dns: Vec<Option<Dns>>,
    pub outcome: Outcome,
    pub client: Option<Client>,
}

impl NewTunnel {
    pub fn begin(file: Arc<config::Tunnel>, server: &Arc<ControlServer>) -> Result<Self, Failure> {
        tracing::info!("{} is in a new file, and starts", file.name);
        advice::on_guard(&file);
        let claim = server.serve_commands(NO_ID, &file.name)?;
        let mut managed = ManagedTunnel::new(NO_ID, file, Some(claim));
        match Self::set_up(&mut managed) {
            Ok((tunnel, outline)) => Ok(Self {
                managed,
                tunnel,
                outline,
            }),
            Err(failure) => {
                undo_start(managed);
                Err(failure)
            }
        }
    }

    fn set_up(managed: &mut ManagedTunnel) -> Result<(Tunnel, Outline), Failure> {
        let state = managed.begin_start()?;
        let file = &*managed.file;
        let answers = Resolver::new(EventFd::new()?).resolve_all([(NO_ID, file)].into_iter());
        let listener = Listener::bind(file.listen_port, file.mark(), 1)?;
        let tunnel = Tunnel::create(managed, listener, &answers)?;
        let answers = Vec::from_iter(answers.into_iter().map(|(_, answer)| answer));
        Ok((tunnel, Outline::of_start(file, state, &answers)))
    }
}

fn undo_start(tunnel: ManagedTunnel) {
    let undone = tunnel.finish_stop(StopReason::FailedStart);
    undone.unwrap_or_else(|it| tracing::warn!("{it}"));
}

fn stopping() -> Failure {
    Failure::with_optional_cure("the gateway is stopping", None)
}

// The old program.
impl Supervisor {
    pub(super) fn restart(&mut self, client: Client) {
        let mut outcome = Outcome::begin(Operation::Restart);
        secrets::with_stack_wipe(|| self.replace_program(Vec::new(), Some(&client), &mut outcome));
        outcome.finish(Some(client));
    }

    /// Returns only after a failure, and this program then goes on without the `new` tunnels.
    pub(super) fn replace_program(
        &mut self,
        mut new: Vec<NewTunnel>,
        client: Option<&Client>,
        outcome: &mut Outcome,
    ) {
        let wg = gate::WG.close();
        let mut flows = Vec::new();
        let failed = self.try_to_replace(&mut new, &mut flows, client, outcome.clone());
        self.server.control.call(|it| it.cancel_restart(flows));
        drop(wg);
        outcome.note(failed);
        for NewTunnel {
            managed, tunnel, ..
        } in new
        {
            drop(tunnel);
            undo_start(managed);
        }
    }

    fn try_to_replace(
        &mut self,
        new: &mut [NewTunnel],
        flows: &mut Vec<FlowState>,
        client: Option<&Client>,
        outcome: Outcome,
    ) -> Result<Infallible, Failure> {
        let all = || self.files().chain(new.iter().map(|it| &*it.managed.file));
        memory::check_room_for_copies(all())?;
        let (files, peers) = (
            self.sources.needed_files(all()),
            self.on_control(|it| it.count_peers())?,
        );
        if let Some(pipe) = files.iter().find(|it| it.exists() && !it.is_file()) {
            let cause = format_args!("{} cannot be read again", pipe.display());
            return Err(Failure::new(cause, "start the gateway from regular files"));
        }
        let timeout = time_to_prepare(peers + all().map(|it| it.peers.len()).sum::<usize>());
        // A reload is no upgrade, so it runs the program that is running.
        let path = match outcome.operation {
            Operation::Reload => Path::new(Program::RUNNING),
            Operation::Restart => self.program.installed(),
        };
        tracing::info!("restarting with {}", path.display());

        let mut descriptors = Descriptors::default();
        let program = descriptors.add(Program::open(path)?)?;
        let snapshot = Memfd::new("files").to("make room for the files in memory")?;
        let running = self.with_descriptors(&mut descriptors, Control::record)?;
        let mut tunnels = Vec::new();
        for (managed, tunnel) in self.tunnels.iter().zip(running) {
            tunnels.push((managed.record(false, &mut descriptors)?, tunnel));
        }
        for it in new {
            let tunnel = (it.tunnel).record(mem::take(&mut it.outline), &mut descriptors)?;
            tunnels.push((it.managed.record(true, &mut descriptors)?, tunnel));
        }
        let mut handover = Handover {
            files: files.iter().map(Into::into).collect(),
            program,
            snapshot: descriptors.add(&snapshot)?,
            has_xdp_program: self.on_control(|it| it.router().fast_path().has_program())?,
            metrics: self.process.1.map(|it| it.listen),
            tunnels,
            process: None,
        };
        let stand_in = StandIn::start(path, &handover, &descriptors, timeout)?;
        self.guard_edits(&files, &snapshot)?;

        let mut process = ProcessRecord::new(self, &stand_in, client, outcome, &mut descriptors)?;
        let programs = Programs {
            new: program,
            old: process.old_program,
        };
        let _others = gate::OTHERS.close();
        *flows = self.on_control(Control::close_ports)?;
        thread::sleep(LAST_FRAMES);
        let (nics, warning) = self.hand_over(&stand_in.channel(), &mut descriptors)?;

        // The stand-in forwards now, and this program's control thread has stopped for good.
        process.outcome.warnings.extend(warning);
        (process.nics, process.flows) = (nics, mem::take(flows));
        handover.process = Some(process);
        systemd::extend_watchdog(timeout);
        let memfd = loop {
            match handover.write(&descriptors) {
                Ok(memfd) => break memfd,
                // The host stays as after a crash.
                Err(_) if hooks::has_stop_signal() => signal_hook::low_level::exit(1),
                Err(failure) => tracing::warn!(target: "recurring", "{failure}"),
            }
            thread::sleep(SHORTAGE_PAUSE);
        };
        self.pass_on_requests();
        self.program.replace(programs, &memfd, &descriptors)
    }

    /// Waits while the NICs are being bound. Returns their state, and the stand-in's warning.
    fn hand_over(
        &self,
        channel: &Channel,
        descriptors: &mut Descriptors,
    ) -> Result<(NicsState<Fd>, Option<String>), Failure> {
        let deadline = Instant::now() + BINDING_TIMEOUT;
        while !hooks::has_stop_signal() {
            let channel = channel.clone();
            let handed_over = self.with_descriptors(descriptors, move |control, descriptors| {
                let Some(nics) = control.record_nics(descriptors)? else {
                    return Ok(None);
                };
                Ok(Some((nics, control.hand_over(&channel)?)))
            });
            match handed_over? {
                Some(done) => return Ok(done),
                None if Instant::now() < deadline => thread::sleep(BINDING_POLL),
                None => {
                    return Err(Failure::new(
                        "the ports are still being bound",
                        "try again, and look for a stuck driver in `dmesg`",
                    ));
                }
            }
        }
        Err(stopping())
    }

    /// The next program applies the files' edits tunnel by tunnel, so a prefix that moves needs its new
    /// guard first. The files may have settings that only that program knows.
    fn guard_edits(&self, paths: &[PathBuf], snapshot: &Memfd) -> Result<(), Failure> {
        if self.tunnels.len() < 2 {
            return Ok(());
        }
        let (overrides, snapshot) = (&self.sources.overrides, read_snapshot(snapshot));
        let Ok(config) = config::load_through(paths, overrides, memory::free(), Some(&snapshot))
        else {
            return Ok(());
        };
        let runs = |file: &config::Tunnel| self.files().any(|it| it.name == file.name);
        let files = Vec::from_iter(config.tunnels.into_iter().filter(runs).map(Arc::new));
        self.files().try_for_each(|old| {
            let new = files.iter().find(|it| it.name == old.name);
            new.map_or(Ok(()), |new| guard_moving_prefixes(old, new, &files))
        })
    }

    /// The next program gets the signals that wait here. The clients are told to ask that program.
    fn pass_on_requests(&mut self) {
        self.signals.stop();
        while !self.signals.has_ended() {
            (self.postponed).extend(self.requests.recv_timeout(SIGNALS_POLL));
        }
        for request in self.postponed.drain(..).chain(self.requests.try_iter()) {
            match request {
                Request::Signal(signal) => _ = raise(signal),
                // The next program finds the interface gone too.
                Request::Stop(_, None) => {}
                Request::Stop(_, Some(client))
                | Request::Reload(_, client)
                | Request::ReloadPeer(.., client)
                | Request::Restart(client)
                | Request::Process(client) => {
                    client.answer::<()>(Err(control_socket::restarting()))
                }
            }
        }
    }

    fn on_control<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Control) -> T + Send + 'static,
    ) -> Result<T, Failure> {
        self.server.control.call(job).ok_or_else(stopping)
    }

    /// Lends the descriptors to a job on the control thread.
    fn with_descriptors<T: Send + 'static>(
        &self,
        descriptors: &mut Descriptors,
        job: impl FnOnce(&mut Control, &mut Descriptors) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let mut lent = mem::take(descriptors);
        let result;
        (result, *descriptors) = self.on_control(move |control| (job(control, &mut lent), lent))?;
        result
    }
}

// The new program.
impl Supervisor {
    pub(super) fn finish_restart(&mut self, arrival: Arrival) {
        let (mut outcome, control) = (arrival.outcome, self.server.control.clone());
        arrival.stand_in.dismiss();
        systemd::extend_watchdog(Duration::ZERO);
        let ids = self.tunnels.iter().map(|it| it.id).collect();
        outcome.note(in_any_order(ids, |&id| {
            let settled = control.call_on(id, |tunnel, shared| tunnel.settle(shared));
            settled.unwrap_or(Ok(()))
        }));
        self.server.is_ready.store(true, Ordering::Release);
        drop(arrival.gates);

        let mut failed = Vec::new();
        for (tunnel, dns) in self.tunnels.iter_mut().zip(arrival.dns) {
            let Some(dns) = dns else {
                match outcome.note(tunnel.finish_start()) {
                    Some(()) => advice::on_forwarding(&tunnel.file, &self.process.0),
                    None => failed.push(tunnel.id),
                }
                continue;
            };
            tunnel.follow_dns(&dns, &mut outcome.warnings);
            let has_new_hooks =
                (tunnel.hooks.as_ref()).is_some_and(|it| !it.match_config(&tunnel.file));
            if has_new_hooks && outcome.operation == Operation::Restart {
                let name = &tunnel.file.name;
                let warning = format!(
                    "the hooks of {name} have changed; `tightwire reload {name}` runs them"
                );
                outcome.warnings.push(warning);
            }
        }
        for id in failed {
            outcome.note(self.remove(id, StopReason::FailedStart));
        }
        self.open_ports();
        outcome.note(self.check_ports());
        tracing::info!("restarted as version {}", env!("CARGO_PKG_VERSION"));
        outcome.finish(arrival.client);
    }

    /// A start would have failed for a port that lacks the required mode. This one leaves it to Linux.
    fn check_ports(&self) -> Result<(), Failure> {
        if self.process.0.xdp == config::XdpMode::Auto {
            return Ok(());
        }
        let ports = self.on_control(|it| it.router().fast_path().ports().to_vec())?;
        ports
            .into_iter()
            .find(|it| it.mode.is_none())
            .map_or(Ok(()), |port| {
                let (name, reason) = (port.name, port.reason.unwrap_or_default());
                Err(Failure::new(
                    format_args!(
                        "port {name} cannot have {} mode, and takes the kernel path: {reason}",
                        self.process.0.xdp
                    ),
                    "with xdp = \"auto\" each port takes the best path that it has",
                ))
            })
    }
}
