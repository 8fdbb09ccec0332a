//! `tightwire NAME`, as wg-quick calls a userspace implementation: it makes the device, and returns
//! once `wg` can set that up.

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
use crate::{Failure, log};

const VARIABLE: &str = "WG_QUICK_USERSPACE_IMPLEMENTATION";

/// The tunnel, if wg-quick seems to be the caller. Otherwise a lone word is a mistyped command.
pub fn requested(is_command: impl Fn(&str) -> bool) -> Option<String> {
    let arguments: Vec<_> = env::args_os().collect();
    let [program, name]: [OsString; 2] = arguments.try_into().ok()?;
    let is_named =
        Path::new(&env::var_os(VARIABLE)?).file_name() == Path::new(&program).file_name();
    let name = name
        .into_string()
        .ok()
        .filter(|it| !it.starts_with('-') && !is_command(it))?;
    (is_named && tightwire_config::check_interface_name(&name).is_ok()).then_some(name)
}

pub fn detach(name: &str) -> Result<(), Failure> {
    let action = "start the gateway";
    let mut command = Command::new(env::current_exe().to(action)?);
    command
        .args(["device", name, &parent_id().to_string()])
        .current_dir("/")
        .process_group(0);
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .to(action)?;
    let is_ready = child
        .stdout
        .take()
        .is_some_and(|mut it| it.read_exact(&mut [0]).is_ok());
    if !is_ready {
        // It has said why.
        process::exit(child.wait().to(action)?.code().unwrap_or(1));
    }
    Ok(())
}

/// The process that stays.
pub fn run_device(name: &str, wg_quick: i32) -> Result<(), Failure> {
    // wg-quick waits for us, so its id cannot have been reused.
    let wg_quick = Pid::from_raw(wg_quick).and_then(|it| pidfd_open(it, PidfdFlags::empty()).ok());
    service::serve_device(name, wg_quick, || {
        // Whoever else reads wg-quick's output would wait for our end.
        if !log::is_journal() {
            let null = File::options().write(true).open("/dev/null");
            let _ = null.map(rustix::stdio::dup2_stderr);
        }
        let _ = terminal::print("\n");
    })
}
