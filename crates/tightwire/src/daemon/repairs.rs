//! Puts back what Linux or another program takes from a running tunnel.

use tightwire_host::netlink::Netlink;
use tightwire_host::provision::{self, Present};
use tightwire_host::routing::View;
use tightwire_sys::Error;

use super::tunnel::Tunnel;

#[derive(Default)]
pub struct Repairs {
    /// How often a missing guard or rule was put back.
    made: u64,
    /// How often in a row that has failed.
    failed: u64,
    /// `wg-quick down` deletes a tunnel's rules until they stay away, so its repair has to wait.
    is_postponed: bool,
}

impl Repairs {
    pub fn have_failed(&self) -> bool {
        self.failed > 0 || self.is_postponed
    }

    /// It warns ever more rarely, so that a program that keeps deleting them cannot fill the log.
    pub fn restore_defences(&mut self, tunnels: &[Tunnel]) {
        let Err(error) = self.try_to_restore(tunnels) else {
            return self.failed = 0;
        };
        self.failed += 1;
        if self.failed.is_power_of_two() {
            tracing::warn!("{}", error.to_line());
        }
    }

    fn try_to_restore(&mut self, tunnels: &[Tunnel]) -> Result<(), Error> {
        let mut netlink = Netlink::open()?;
        let present = Present::list(&mut netlink)?;
        let mut outcome = Ok(());
        self.is_postponed = false;
        for tunnel @ Tunnel { name, defences, .. } in tunnels {
            if tunnel.wg_quick_down.is_running() {
                self.is_postponed = true;
                continue;
            }
            match defences.restore(&mut netlink, &tunnel.plan(), &present) {
                Ok(false) => {}
                Ok(true) => self.warn(name),
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }

    fn warn(&mut self, name: &str) {
        self.made += 1;
        if self.made.is_power_of_two() {
            tracing::warn!(
                "{name}: a leak guard or routing rule was deleted, and is back; stop the \
                 program that deletes them, since packets can leak until each repair"
            );
        }
    }
}

/// With the device of any member, Linux deletes a whole IPv4 multipath route.
pub fn rejoin(tunnels: &[Tunnel], view: &View) {
    for tunnel in tunnels.iter().filter(|it| it.is_multipath()) {
        if view
            .links
            .get(&tunnel.identity.device)
            .is_some_and(|it| it.is_up)
            && let Err(error) = connect(tunnel)
        {
            tracing::warn!("{}", error.to_line());
        }
    }
}

/// Linux deletes a device's routes and IPv6 addresses when it is set down.
pub fn reconnect(tunnel @ Tunnel { name, .. }: &Tunnel) {
    match connect(tunnel) {
        Ok(()) => tracing::info!("{name} was set down and up, and has its routes again"),
        Err(error) => tracing::warn!("{}", error.to_line()),
    }
}

fn connect(tunnel: &Tunnel) -> Result<(), Error> {
    provision::connect(
        &mut Netlink::open()?,
        &tunnel.plan(),
        tunnel.identity.device,
    )
}
