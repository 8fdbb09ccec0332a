//! `show`: prints the status of running tunnels.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use tightwire_sys::clock;

use crate::Failure;
use crate::api::control_socket::{self, Request};
use crate::api::status::{Directions, Liveness, Offload, Peer, Port, Status};
use crate::cli::terminal;
use crate::daemon::hooks;
use crate::text::{escape, list, percentage, size};

/// The JSON has the other rules that have kept packets on the kernel path.
const SHOWN_RULES: usize = 5;

pub fn run(name: Option<&str>, json: bool) -> Result<(), Failure> {
    let Some(name) = name else {
        return show_all(json);
    };
    let status: Status =
        control_socket::ask(name, request())?.ok_or_else(|| control_socket::not_running(name))?;
    match json {
        true => terminal::print_json(&status),
        false => terminal::print(status.to_string()),
    }
}

/// `Show` fails until the up hooks have finished, so a hook that calls `show` must use `Peek`.
fn request() -> Request {
    match hooks::is_inside_hook() {
        true => Request::Peek,
        false => Request::Show,
    }
}

/// One tunnel that fails to answer does not hide the others.
fn show_all(json: bool) -> Result<(), Failure> {
    let (mut tunnels, mut outcome) = (Vec::<Status>::new(), Ok(()));
    for name in control_socket::names()? {
        match control_socket::ask(&name, request()) {
            Ok(status) => tunnels.extend(status),
            Err(failure) => outcome = outcome.and(Err(failure)),
        }
    }
    if tunnels.is_empty() {
        return outcome.and(Err(control_socket::none_running()));
    }
    if json {
        terminal::print_json(&tunnels)?;
    } else {
        let texts: Vec<_> = tunnels.iter().map(Status::to_string).collect();
        terminal::print(texts.join("\n"))?;
    }
    outcome
}

impl Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "interface: {}", self.name)?;
        let key = self.public_key.as_deref();
        writeln!(f, "  public key: {}", key.unwrap_or("(none)"))?;
        writeln!(f, "  listening port: {}", self.listen_port)?;
        if let Some(mark) = self.fwmark {
            writeln!(f, "  fwmark: {mark:#x}")?;
        }
        writeln!(f, "  mtu: {}", self.mtu)?;
        match self.multipath {
            Some(Liveness::Alive) => writeln!(f, "  multipath: alive")?,
            Some(Liveness::Dead) => writeln!(f, "  multipath: dead, so it takes no flows")?,
            None => {}
        }
        if self.standby {
            let state = "silent until this host has its source address";
            writeln!(f, "  standby: {state}")?;
        }
        for warning in &self.warnings {
            writeln!(f, "  warning: {}", escape(warning))?;
        }
        write!(f, "  threading: {}", self.threading)?;
        if self.lanes > 1 {
            write!(f, ", lanes: {}", self.lanes)?;
        }
        if self.workers > 0 {
            write!(f, ", workers: {}", self.workers)?;
        }
        writeln!(f, "{}", if self.busy_poll { ", busy polling" } else { "" })?;
        self.write_placement(f)?;
        writeln!(f, "  cipher: {}", self.crypto)?;
        for port in &self.ports {
            writeln!(f, "  {port}")?;
        }
        writeln!(f, "  fast path: {}", self.packets.fast)?;
        writeln!(f, "  kernel path: {}", self.packets.kernel)?;
        if self.packets.total() > 0 {
            let share = percentage(self.packets.fast.total(), self.packets.total());
            writeln!(f, "  fast share: {share} of packets")?;
        }
        write!(f, "{}", self.offload)?;
        writeln!(f, "  handshakes: {}", nonzero(&self.handshakes))?;
        writeln!(f, "  drops: {}", nonzero(&self.drops))?;
        self.peers.iter().try_for_each(|peer| write!(f, "\n{peer}"))
    }
}

impl Status {
    fn write_placement(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for group in self.threads.chunk_by(|a, b| a.cpus == b.cpus) {
            if !group[0].cpus.is_empty() {
                let names = list(group.iter().map(|thread| &thread.name));
                writeln!(f, "  {names}: on CPU {}", list(&group[0].cpus))?;
            }
        }
        for group in self.interrupts.chunk_by(|a, b| a.nic == b.nic) {
            let pins = group
                .iter()
                .map(|it| format!("{} on CPU {}", it.irq, it.cpu));
            let nic = escape(&group[0].nic);
            writeln!(f, "  interrupts of {nic}: {}", list(pins))?;
        }
        let mut bytes = BTreeMap::<_, u64>::new();
        for pool in &self.frame_pools {
            *bytes.entry((pool.node, pool.huge_pages)).or_default() += pool.bytes as u64;
        }
        bytes.into_iter().try_for_each(|((node, is_huge), bytes)| {
            let pages = if is_huge { "huge" } else { "ordinary" };
            let node = node.map_or(String::new(), |node| format!(" on node {node}"));
            writeln!(f, "  frames: {} in {pages} pages{node}", size(bytes))
        })
    }
}

impl Display for Offload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(cause) = &self.unavailable {
            return writeln!(f, "  offload: unavailable: {}", escape(cause));
        }
        if !self.active {
            return Ok(());
        }
        writeln!(f, "  offloaded flows: {} of {}", self.flows, self.limit)?;
        let reasons = nonzero(&self.kernel_packets);
        writeln!(f, "  kernel path by reason, estimated: {reasons}")?;
        self.rules.iter().take(SHOWN_RULES).try_for_each(|it| {
            writeln!(
                f,
                "    {} since the rules last changed, because {}",
                it.packets,
                escape(&it.rule)
            )
        })
    }
}

impl Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "port {}: {}", self.name, self.path)?;
        if let Some(reason) = &self.reason {
            write!(f, " ({reason})")?;
        }
        write!(f, ", queues: {}", self.queues)?;
        let losses = [
            ("lost to overflow", self.rx_overflows.iter().sum()),
            ("dropped by the link", self.tx_drops),
        ];
        let mut losses = losses.into_iter().filter(|&(_, count)| count > 0);
        losses.try_for_each(|(how, count)| write!(f, ", {how}: {count}"))
    }
}

impl Display for Directions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (encrypted, decrypted) = (self.encrypted, self.decrypted);
        write!(f, "{encrypted} encrypted, {decrypted} decrypted")
    }
}

impl Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_peer_heading(f, &self.public_key, self.name.as_deref())?;
        if let Some(endpoint) = self.endpoint {
            writeln!(f, "  endpoint: {endpoint}")?;
        }
        writeln!(f, "  allowed ips: {}", list(&self.allowed_ips))?;
        let handshake = match self.latest_handshake {
            0 => "never".into(),
            at => ago(clock::wall().as_secs().saturating_sub(at)),
        };
        writeln!(f, "  latest handshake: {handshake}")?;
        let (received, sent) = (size(self.rx_bytes), size(self.tx_bytes));
        writeln!(f, "  transfer: {received} received, {sent} sent")?;
        if let Some(seconds) = self.persistent_keepalive {
            writeln!(f, "  persistent keepalive: every {seconds} s")?;
        }
        if let Some(source) = self.last_refused_source {
            let count = self.source_not_allowed;
            writeln!(
                f,
                "  refused for their source: {count}, the last from {source}; \
                 if that is this peer's, add it to `allowed_ips`"
            )?;
        }
        Ok(())
    }
}

pub fn write_peer_heading(f: &mut fmt::Formatter, key: &str, name: Option<&str>) -> fmt::Result {
    match name {
        Some(name) => writeln!(f, "peer: {key} ({})", escape(name)),
        None => writeln!(f, "peer: {key}"),
    }
}

fn nonzero(counters: &BTreeMap<String, u64>) -> String {
    let nonzero = counters.iter().filter(|&(_, &count)| count > 0);
    list(nonzero.map(|(name, count)| format!("{name} {count}")))
}

fn ago(seconds: u64) -> String {
    let (minutes, hours) = (seconds / 60, seconds / 3600);
    match seconds {
        0..60 => format!("{seconds} s ago"),
        60..3600 => format!("{minutes} min {} s ago", seconds % 60),
        3600..86_400 => format!("{hours} h {} min ago", minutes % 60),
        _ => format!("{} d {} h ago", hours / 24, hours % 24),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::metrics::sample;

    #[test]
    fn the_fast_share_comes_with_the_reasons_for_the_rest() {
        let mut status = sample::offloading("tw0");
        status.offload.rules[1].rule = "a\x1b[2J".into();
        let expected = r"
  fast share: 47.4% of packets
  offloaded flows: 24 of 262144
  kernel path by reason, estimated: new_flow 25, rule 90
    60 since the rules last changed, because `limit` in `nft` chain `inet test between`, handle 7 keeps state
    26 since the rules last changed, because a\u{1b}[2J
  handshakes: ";
        assert!(status.to_string().contains(expected), "{status}");

        status.offload.unavailable = Some("no ctnetlink".into());
        let expected = "packets\n  offload: unavailable: no ctnetlink\n  handshakes: ";
        assert!(status.to_string().contains(expected), "{status}");
    }

    #[test]
    fn a_gateway_from_before_offload_is_still_shown() {
        let text = sample::status("tw0").to_string();
        assert!(text.contains("47.4% of packets\n  handshakes: "), "{text}");
    }

    #[test]
    fn sizes_and_ages_change_unit_at_their_boundaries() {
        let sizes = [0, 1023, 1024, 3 << 29, u64::MAX].map(size);
        assert_eq!(
            sizes,
            ["0 B", "1023 B", "1.00 KiB", "1.50 GiB", "16.00 EiB"]
        );
        let ages = [59, 60, 3660, 90_000].map(ago);
        assert_eq!(
            ages,
            ["59 s ago", "1 min 0 s ago", "1 h 1 min ago", "1 d 1 h ago"]
        );
    }
}
