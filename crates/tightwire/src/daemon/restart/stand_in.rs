//! The child that forwards on the kernel path while the process replaces its program.
//!
//! It runs no hook, answers no client, saves no state, and leaves the ports and the routes alone.

use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{io, process};

use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid,
};
use tightwire_config::{Dataplane, Metrics, Overrides};
use tightwire_io::{FastPath, NicsState};
use tightwire_sandbox::secrets;
use tightwire_sandbox::threads::{Role, spawn};
use tightwire_sys::{Context, Error};

use super::{Channel, Descriptors, Handover, program, time_to_prepare};
use crate::api::{control_socket, metrics};
use crate::daemon::control::{Channels, Control, ControlHandle};
use crate::daemon::layout::Layout;
use crate::daemon::{hooks, safeguards, start};
use crate::{Failure, log};

/// How often the wait for the stand-in checks for a stop signal.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const CURE: &str = "the old program goes on; install one that works, or see the log";

/// The parent's handle. Dropping it ends the stand-in.
pub struct StandIn {
    id: Option<Pid>,
    channel: Channel,
}

impl StandIn {
    /// Returns once the program at `path` is prepared to take the sessions.
    pub fn start(
        path: &Path,
        handover: &Handover,
        descriptors: &Descriptors,
        timeout: Duration,
    ) -> Result<Self, Failure> {
        let (channel, theirs) = Channel::new()?;
        let mut command = program::command(path);
        // The process's next program logs all else that the stand-in would.
        command
            .stdin(Stdio::from(theirs))
            .env(log::VARIABLE, "error");
        command.env_remove("NOTIFY_SOCKET");
        let file = handover.send(descriptors, &mut command)?;
        let child = command.spawn().map_err(|os| {
            let error = Error::system(format_args!("run {}", path.display()), &os);
            let cure = tightwire_sys::cure_for_shortage(&os).unwrap_or(CURE);
            error.with_cure(cure)
        })?;
        drop((command, file));
        let mut stand_in = Self::inherit(child.id().cast_signed(), channel);

        let deadline = Instant::now() + timeout;
        let failed = |why: &str| Failure::new(format_args!("{} {why}", path.display()), CURE);
        while !stand_in.channel.wait(Some(POLL_INTERVAL)) {
            if hooks::has_stop_signal() {
                return Err(Failure::with_optional_cure("the gateway is stopping", None));
            } else if Instant::now() >= deadline {
                return Err(failed(&format!(
                    "is not ready after {} s",
                    timeout.as_secs()
                )));
            }
        }
        match stand_in.channel.read_report(timeout) {
            Ok(report) => report.map(|_| stand_in),
            Err(_) => Err(failed(&format!(
                "has ended without taking over ({})",
                stand_in.end()
            ))),
        }
    }

    pub(super) fn inherit(id: i32, channel: Channel) -> Self {
        let id = Pid::from_raw(id.max(0));
        Self { id, channel }
    }

    pub fn id(&self) -> i32 {
        Pid::as_raw(self.id)
    }

    pub fn channel(&self) -> Channel {
        self.channel.clone()
    }

    /// Returns the exit status. The ID cannot have been reused, since nothing else reaps this child.
    fn end(&mut self) -> String {
        let ended = self.id.take().and_then(|id| {
            let _ = kill_process(id, Signal::KILL);
            retry_on_intr(|| waitpid(Some(id), WaitOptions::empty())).ok()?
        });
        let status = ended.map_or(0, |(_, status)| status.as_raw());
        process::ExitStatus::from_raw(status).to_string()
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.end();
    }
}

/// The stand-in's main function. Its standard input is the channel.
pub(super) fn run(
    handover: Handover,
    descriptors: Descriptors,
    overrides: &Overrides,
) -> Result<(), Failure> {
    // If the parent has died already, the channel shows that.
    let _ = set_parent_process_death_signal(Some(Signal::KILL));
    program::set_name("stand-in".as_ref());
    log::start();
    let channel = io::stdin().as_fd().try_clone_to_owned();
    let channel = Channel::from(channel.to("open the channel to the gateway")?);
    let prepared = secrets::with_stack_wipe(|| prepare(handover, descriptors, overrides));
    let (mut control, handle) = prepared.unwrap_or_else(|failure| {
        channel.report(Err(failure));
        process::exit(1)
    });
    let timeout = time_to_prepare(control.count_peers());
    let (back, (begin, has_begun)) = (channel.clone(), crossbeam::channel::bounded::<()>(0));
    spawn("hand-back", Role::PLAIN, move || {
        let _ = has_begun.recv();
        while !back.wait(None) {}
        if let Ok(Ok(_)) = back.read_report(timeout) {
            handle.call(move |control| control.hand_over(&back));
        }
        process::exit(0)
    })?;
    Role::of_control(false)
        .with_access_to(control_socket::DIRECTORY)
        .assume();

    // Without a message, the parent is dead or has given up, and nobody wants a stand-in.
    let Ok(sessions) = channel.ask_for_sessions(timeout) else {
        return Ok(());
    };
    let warning = secrets::with_stack_wipe(|| control.take_over(Ok(sessions), false));
    channel.report(Ok(warning));
    drop(begin);
    control.run();
    Ok(())
}

/// Checks all that the process's next program will need, and builds a gateway without ports.
fn prepare(
    handover: Handover,
    mut descriptors: Descriptors,
    overrides: &Overrides,
) -> Result<(Control, ControlHandle), Failure> {
    safeguards::abort_on_thread_failure()?;
    let (mut config, managed) = super::load(&handover, overrides)?;
    let (wanted, _) = start::choose_layout(&mut config.dataplane)?;
    let filters = start::filters(&config.dataplane);
    FastPath::check(&config.dataplane.ports, &filters, handover.has_xdp_program)?;
    if let Some(Metrics { mut listen }) = config.metrics {
        // The old program's listener has the port, so only the address can be tried.
        if handover
            .metrics
            .is_some_and(|it| it.port() == listen.port())
        {
            listen.set_port(0);
        }
        if handover.metrics != config.metrics.map(|it| it.listen) {
            metrics::Listener::bind(listen)?;
        }
    }

    // The lanes are not pinned and do not spin, since the process's lanes have those CPUs.
    let dataplane = Dataplane {
        lanes: Some(wanted.threads.lanes),
        ..Dataplane::default()
    };
    let layout = (&dataplane, Layout::choose(&dataplane, &[])?);
    let (channels, handle, _) = Channels::new()?;
    let tunnels = managed
        .iter()
        .zip(handover.tunnels.into_iter().map(|it| it.1));
    let control = super::prepare(
        tunnels,
        layout,
        NicsState::default(),
        &mut descriptors,
        channels,
    )?;
    control
        .tunnels()
        .iter()
        .try_for_each(|it| it.check_edits())?;
    Ok((control, handle))
}
