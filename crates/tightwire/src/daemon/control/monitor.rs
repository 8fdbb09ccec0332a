//! Takes changes of the host's network from the router at a bounded rate, and passes them to the
//! tunnels.

use std::sync::Arc;
use std::time::Duration;

use tightwire_host::netlink::Netlink;
use tightwire_host::provision::{self, Installed};
use tightwire_packet::PrefixTable;
use tightwire_protocol::Instant;
use tightwire_sandbox::orphans;
use tightwire_sys::{Error, clock};

use super::{Shared, Tunnel};

/// How often to check what causes no netlink event: sysctls, path MTUs and the use of neighbours.
const TICK: Duration = Duration::from_secs(1);
/// The pause after a rebuild or tick, in multiples of its duration. A storm of changes thus gets a
/// tenth of the control thread.
const PAUSE_FACTOR: u32 = 9;
/// A change must still take effect within a second.
const MAX_REBUILD_PAUSE: Duration = Duration::from_millis(300);

pub struct HostMonitor {
    next_rebuild: Instant,
    next_tick: Instant,
    /// A leak guard or rule may still be missing, so each tick tries to restore it.
    lacks_leak_protection: bool,
}

impl HostMonitor {
    pub fn new() -> Self {
        Self {
            next_rebuild: Instant::default(),
            next_tick: clock::now() + TICK,
            lacks_leak_protection: false,
        }
    }

    /// Does what is due. Returns when to call it again.
    pub fn poll(&mut self, now: Instant, tunnels: &mut [Tunnel], shared: &mut Shared) -> Instant {
        // A new firewall rule must not wait for the pause between rebuilds.
        if shared.router.poll_firewall() {
            publish(&PrefixTable::default(), tunnels, shared);
        }
        shared.router.poll_nics(&shared.lanes);
        if shared.router.has_changes()
            && now >= self.next_rebuild
            && let Err(error) = self.rebuild(now, tunnels, shared)
        {
            tracing::warn!("{}", error.to_line());
            self.next_rebuild = now + TICK;
        }
        if now >= self.next_tick {
            self.tick(tunnels, shared);
            // With thousands of VLANs, reading their sysctls takes a while.
            let duration = clock::now().saturating_duration_since(now);
            self.next_tick = now + TICK.max(duration * PAUSE_FACTOR);
        }
        match shared.router.has_changes() {
            true => self.next_tick.min(self.next_rebuild),
            false => self.next_tick,
        }
    }

    /// Opens the fast path, as far as the firewall allows at this moment.
    pub fn open_ports(&mut self, tunnels: &mut [Tunnel], shared: &mut Shared) {
        shared.router.catch_up();
        // After an error, the next round tries again and logs it.
        let _ = self.rebuild(clock::now(), tunnels, shared);
        shared.router.set_ports_open(true);
        publish(&PrefixTable::default(), tunnels, shared);
    }

    /// Leaves all traffic to the kernel path.
    pub fn close_ports(&mut self, tunnels: &mut [Tunnel], shared: &mut Shared) {
        shared.router.set_ports_open(false);
        publish(&PrefixTable::default(), tunnels, shared);
    }

    pub fn rebuild(
        &mut self,
        now: Instant,
        tunnels: &mut [Tunnel],
        shared: &mut Shared,
    ) -> Result<(), Error> {
        let changes = shared.router.take_changes(&shared.lanes)?;
        if changes.interfaces.is_some() {
            follow_absent_devices(tunnels, shared);
        }
        if changes.is_tunnel_deleted {
            rejoin_multipath_routes(tunnels, shared);
        }
        if changes.may_lack_leak_protection {
            self.restore_leak_protection(tunnels);
        }
        if let Some(restarted) = changes.interfaces {
            follow_interfaces(&restarted, tunnels, shared);
        }
        publish(&changes.destinations, tunnels, shared);
        let end = clock::now();
        let pause = end.saturating_duration_since(now) * PAUSE_FACTOR;
        self.next_rebuild = end + pause.min(MAX_REBUILD_PAUSE);
        Ok(())
    }

    fn tick(&mut self, tunnels: &mut [Tunnel], shared: &mut Shared) {
        if self.lacks_leak_protection {
            self.restore_leak_protection(tunnels);
        }
        follow_absent_devices(tunnels, shared);
        // Until the ports open, a restart's stand-in may be this thread's child.
        if shared.router.fast_path().is_open {
            orphans::reap();
        }
        if shared.router.tick(&shared.lanes) {
            publish(&PrefixTable::default(), tunnels, shared);
        }
        for tunnel in tunnels {
            // A port that has just become usable may be the first on which flows can be offloaded.
            tunnel.sockets.set_sampling(shared.router.udp_filter());
            tunnel.device.handle_tick();
            tunnel.run_actions(shared);
        }
    }

    fn restore_leak_protection(&mut self, tunnels: &[Tunnel]) {
        let count_failures = |mut netlink| {
            let present = Installed::list(&mut netlink)?;
            let fails = |it: &&Tunnel| {
                !it.interface
                    .restore_leak_protection(&it.device, &mut netlink, &present)
            };
            Ok(tunnels.iter().filter(fails).count())
        };
        let failures = Netlink::open().and_then(count_failures);
        let failures = failures
            .inspect_err(|error| tracing::warn!(target: "recurring", "{}", error.to_line()));
        self.lacks_leak_protection = !matches!(failures, Ok(0));
    }
}

/// Updates the XDP program and the lanes. `changed` has the destinations whose routes may differ.
fn publish(changed: &PrefixTable<()>, tunnels: &mut [Tunnel], shared: &mut Shared) {
    shared.router.publish(&shared.lanes);
    for tunnel in tunnels {
        tunnel.handle_routing_change(changed, shared);
    }
}

/// Looks for the devices that this namespace does not have under their index.
fn follow_absent_devices(tunnels: &mut [Tunnel], shared: &mut Shared) {
    for tunnel in &mut *tunnels {
        let link = shared.router.view().links.get(&tunnel.interface.index);
        if !link.is_some_and(|it| provision::is_ours(it) && it.name == tunnel.device.name()) {
            tunnel.follow_device(shared);
        }
    }
    let has_moved_device = tunnels.iter().any(|it| it.interface.is_moved());
    (shared.kernel_paths.udp_gro).set_moved_device(has_moved_device);
}

/// Linux deletes a whole IPv4 multipath route when the interface of any member is deleted.
fn rejoin_multipath_routes(tunnels: &[Tunnel], shared: &Shared) {
    for Tunnel {
        device, interface, ..
    } in tunnels
    {
        let link = shared.router.view().links.get(&interface.index);
        if device.file().settings.multipath && link.is_some_and(|it| it.is_up) {
            interface.restore_routes(device);
        }
    }
}

/// `restarted` has the interfaces that were set down and up again.
fn follow_interfaces(restarted: &[u32], tunnels: &mut [Tunnel], shared: &Shared) {
    let view = shared.router.view();
    let addresses = Arc::new(view.local_addresses());
    for tunnel in tunnels {
        let (device, interface) = (&mut tunnel.device, &tunnel.interface);
        // Linux deletes an interface's routes and IPv6 addresses when it is set down.
        if restarted.contains(&interface.index) && interface.restore_routes(device) {
            tracing::info!(
                "{} was set down and up, and has its routes again",
                device.name()
            );
        }
        device.handle_addresses(clock::now(), &addresses);
        if let Some(link) = view.links.get(&interface.index) {
            tunnel.set_mtu(link.mtu, shared);
        }
    }
}
