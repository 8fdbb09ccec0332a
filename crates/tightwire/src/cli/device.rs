//! `device`: runs a device for another program to set up, as wireguard-go does.
//!
//! A controller runs it in the foreground. wg-quick calls a userspace implementation as `tightwire
//! NAME`. That process starts `tightwire device NAME PID` in the background, and exits once `wg` can
//! configure the device.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::process::{CommandExt, parent_id};
use std::path::Path;
use std::process::{self, Command, Stdio};

use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tightwire_config::Tunnel;
use tightwire_device::blank_tunnel;
use tightwire_sys::Context;

use super::args::tunnel_name;
use super::service;
use super::up::DataplaneFlags;
use crate::cli::terminal;
use crate::daemon::service::Unit;
use crate::daemon::{self, Sources};
use crate::{Failure, log};

const VARIABLE: &str = "WG_QUICK_USERSPACE_IMPLEMENTATION";

#[derive(clap::Args)]
pub struct Options {
    /// The device
    #[arg(value_parser = tunnel_name)]
    name: String,
    /// wg-quick's process id
    #[arg(hide = true, value_parser = clap::value_parser!(i32).range(0..))]
    wg_quick: Option<i32>,
    /// Let a crash delete the device; otherwise it stays, and its routes drop their packets
    #[arg(long)]
    transient: bool,
    #[command(flatten)]
    pub dataplane: DataplaneFlags,
}

/// The process's arguments, with wireguard-go's `-f NAME` in our words. A program that starts
/// wireguard-go may take an existing device to mean that it runs, so that device is transient.
pub fn arguments() -> Vec<OsString> {
    let mut words = Vec::from_iter(env::args_os());
    if words.len() == 3 && (words[1] == "-f" || words[1] == "--foreground") {
        words.splice(1..2, ["device".into(), "--transient".into()]);
    }
    words
}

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

pub fn run(options: Options) -> Result<(), Failure> {
    // wg-quick is waiting for us, so its process id cannot have been reused.
    let wg_quick = options.wg_quick.and_then(Pid::from_raw);
    let sources = Sources {
        wg_quick: wg_quick.and_then(|it| pidfd_open(it, PidfdFlags::empty()).ok()),
        overrides: options.dataplane.overrides(),
        ..service::sources(Unit::Device(options.name.clone()))?
    };
    let tunnel = Tunnel {
        leak_guard: !options.transient,
        ..blank_tunnel(&options.name)
    };
    let is_in_background = options.wg_quick.is_some();
    daemon::run_blank(tunnel, sources, move || {
        if !is_in_background {
            return;
        }
        // Close the inherited standard error, or a reader of wg-quick's output would wait forever.
        if !log::is_journal() {
            let null = File::options().write(true).open("/dev/null");
            let _ = null.map(rustix::stdio::dup2_stderr);
        }
        let _ = terminal::print("\n");
    })
}
