//! `device`: runs a device for wg-quick to set up.
//!
//! wg-quick calls a userspace implementation as `tightwire NAME`. That process starts `tightwire
//! device NAME` in the background, and exits once `wg` can configure the device.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::Path;
use std::process::{self, Command, Stdio};

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tightwire_sys::Context;

use super::service;
use crate::cli::terminal;
use crate::daemon::service::Unit;
use crate::daemon::{self, Sources};
use crate::{Failure, log};

const VARIABLE: &str = "WG_QUICK_USERSPACE_IMPLEMENTATION";

/// The tunnel's name, if wg-quick seems to be the caller. Otherwise a lone word is a mistyped
/// command.
pub fn requested(is_command: impl Fn(&str) -> bool) -> Option<String> {
    let arguments: Vec<_> = env::args_os().collect();
    let [program, name]: [OsString; 2] = arguments.try_into().ok()?;
    let is_named =
        Path::new(&env::var_os(VARIABLE)?).file_name() == Path::new(&program).file_name();
    let name = name.into_string().ok()?;
    let is_tunnel = !name.starts_with('-') && !is_command(&name);
    (is_named && is_tunnel && tightwire_config::check_interface_name(&name).is_ok()).then_some(name)
}

/// Starts the background process, and waits until it is ready.
pub fn detach(name: &str) -> Result<(), Failure> {
    let action = "start the gateway";
    let mut command = Command::new(env::current_exe().to(action)?);
    command.args(["device", name, &parent_id().to_string()]);
    command.current_dir("/").process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    let mut child = command.spawn().to(action)?;
    let is_ready = (child.stdout.take()).is_some_and(|mut pipe| pipe.read_exact(&mut [0]).is_ok());
    if !is_ready {
        // The child has printed the error already.
        process::exit(child.wait().to(action)?.code().unwrap_or(1));
    }
    Ok(())
}

/// Runs the background process.
pub fn run(name: &str, wg_quick: i32) -> Result<(), Failure> {
    // wg-quick is waiting for us, so its process id cannot have been reused.
    let wg_quick = Pid::from_raw(wg_quick).and_then(|it| pidfd_open(it, PidfdFlags::empty()).ok());
    let sources = Sources {
        wg_quick,
        ..service::sources(Unit::Device(name.into()))?
    };
    daemon::run_blank(name, sources, || {
        // Close the inherited standard error, or a reader of wg-quick's output would wait forever.
        if !log::is_journal() {
            let null = File::options().write(true).open("/dev/null");
            let _ = null.map(rustix::stdio::dup2_stderr);
        }
        let _ = terminal::print("\n");
    })
}
