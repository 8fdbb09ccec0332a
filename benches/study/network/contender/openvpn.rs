//! OpenVPN in user space, point to point over UDP.

use std::process::Command;

use anyhow::{Context, Result};
use tightwire_tests::network::Namespace;
use tightwire_tests::{Process, TunnelName, wait_for};

use crate::network::side::Side;

pub const PROGRAM: &str = "/usr/sbin/openvpn";

/// OpenVPN's fastest settings in user space. With its kernel module, it would be a different
/// contender.
const TUNING: &str = "
data-ciphers AES-128-GCM
fast-io
sndbuf 4194304
rcvbuf 4194304
txqueuelen 1000
mssfix 0
ignore-unknown-option disable-dco
disable-dco";

/// A key and its self-signed certificate, which both ends use. Without TLS there is no AES-GCM.
pub fn new_identity() -> Result<String> {
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes \
                     -subj /CN=study -days 30 -keyout - -out -";
    let made = Namespace::new()?.run("openssl", arguments.split_whitespace())?;
    made.success().context("cannot make OpenVPN's certificate")
}

/// Starts OpenVPN. Its device and its files are called `name`.
pub fn start(
    namespace: &Namespace,
    side: Side,
    name: &TunnelName,
    identity: &str,
    mtu: usize,
) -> Result<Process> {
    let identity = name.write_file("pem", identity)?;
    let (identity, remote) = (identity.display(), side.other().endpoint());
    let role = match side {
        Side::Near => "tls-client",
        Side::Far => "tls-server\ndh none",
    };
    let settings = format!(
        "dev {name}\ndev-type tun\ntun-mtu {mtu}\nproto udp4\nremote {}\nport {}\n{role}\n\
         ca {identity}\ncert {identity}\nkey {identity}\n{TUNING}\n",
        remote.ip(),
        remote.port(),
    );
    let mut command = Command::new(PROGRAM);
    command.arg(name.write_file("ovpn", &settings)?);
    let mut process = namespace.spawn(command)?;
    wait_for("OpenVPN to listen", || {
        process.ensure_running()?;
        Ok(process.log().contains("link local").then_some(()))
    })?;
    let device = namespace.link(name.as_str())?;
    device.set_mtu(mtu as u32)?;
    device.set_up()?;
    device.add_route(side.other().prefix(), None)?;
    Ok(process)
}
