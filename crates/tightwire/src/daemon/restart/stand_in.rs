//! The child that forwards on the kernel path while the process replaces its program.
//!
//! It runs no hook, answers no client, saves no state, and leaves the ports and the routes alone.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process;
use std::time::{Duration, Instant};

use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid,
};
use tightwire_config::{Dataplane, Metrics, Overrides, Snapshot};
use tightwire_device::handover::encode;
use tightwire_io::{FastPath, NicsState};
use tightwire_sandbox::secrets;
use tightwire_sandbox::threads::{Role, spawn};
use tightwire_sys::Context;

use super::handover::{Received, Written};
use super::program::{self, CURE};
use super::{Channel, Descriptors, Handover, time_to_prepare};
use crate::api::{control_socket, metrics};
use crate::daemon::control::{Absent, Channels, Control, ControlHandle};
use crate::daemon::layout::Layout;
use crate::daemon::{hooks, safeguards, start};
use crate::{Failure, log};

/// How often the wait for the stand-in checks for a stop signal.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The time for a stand-in that has passed its sessions on to wipe them.
const LAST_STEPS: Duration = Duration::from_secs(1);

/// The parent's handle. Dropping it ends the stand-in.
pub struct StandIn {
    id: Option<Pid>,
    channel: Channel,
}

impl StandIn {
    /// Returns once the handover's program, which was at `path`, is prepared to take the sessions.
    pub fn start(
        path: &Path,
        handover: &Handover,
        descriptors: &Descriptors,
        timeout: Duration,
    ) -> Result<Self, Failure> {
        let (channel, theirs) = Channel::new()?;
        let memfd = &handover.write(descriptors)?;
        let invocation = Written { memfd, descriptors }.for_stand_in(handover.program);
        let id = (invocation.spawn(theirs.as_fd())).map_err(|os| program::cannot_run(path, &os))?;
        drop(theirs);
        let mut stand_in = Self::inherit(id, channel);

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

    /// For a stand-in that has passed its sessions on, and ends by itself.
    pub fn dismiss(self) {
        self.channel.wait(Some(LAST_STEPS));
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
pub(super) fn run(received: Received, overrides: &Overrides) -> Result<(), Failure> {
    let Received {
        handover,
        memfd,
        descriptors,
        ..
    } = received;
    drop(memfd);
    // If the parent has died already, the channel shows that.
    let _ = set_parent_process_death_signal(Some(Signal::KILL));
    program::set_name("stand-in".as_ref());
    // If memory runs out, Linux is to kill this process and not the gateway.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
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

    let taken = secrets::with_stack_wipe(|| control.take_over(&channel, Absent::GiveUp));
    let Ok(warning) = taken else {
        return Ok(());
    };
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
    let snapshot = Snapshot::default();
    let (mut config, managed) = super::load(&handover, overrides, &snapshot)?;
    let kept = File::from(descriptors.take(handover.snapshot)?).write_all(&encode(&snapshot));
    kept.to("keep the files for the new program")?;
    drop(snapshot);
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
    let tunnels = control.tunnels();
    tunnels.iter().try_for_each(|it| it.check_edits(tunnels))?;
    Ok((control, handle))
}
