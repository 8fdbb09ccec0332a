//! A tunnel's paragraph in `show`: the verdict first, and then the settings and counters.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use super::slow_path;
use crate::api::status::{Directions, Liveness, Offload, Port, Status};
use crate::text::{ago, escape, list, percentage, size};

/// The JSON has the other rules that have kept packets on the kernel path.
const SHOWN_RULES: usize = 5;
/// The JSON has the other refused callers.
const SHOWN_REFUSALS: usize = 16;

pub struct ShownTunnel<'a> {
    pub status: &'a Status,
    /// Unix time.
    pub now: u64,
}

impl Display for ShownTunnel<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.status.write_verdict(f)?;
        self.status.write_refusals(f, self.now)?;
        self.status.write_details(f)
    }
}

impl Status {
    fn write_verdict(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(health) = &self.health {
            writeln!(f, "  status: {health}")?;
        }
        match self.packets.total() {
            0 => writeln!(f, "  fast share: no packets yet")?,
            all => {
                let share = percentage(self.packets.fast.total(), all);
                writeln!(f, "  fast share: {share} of packets")?;
            }
        }
        if let Some(reason) = slow_path::reason(self) {
            writeln!(f, "  why not fast: {}", escape(&reason))?;
        }
        if let Some(counts) = self.health.as_ref().map(|it| it.peers) {
            writeln!(
                f,
                "  peers: {} of {} connected",
                counts.connected_peers, counts.peers
            )?;
        }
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
        Ok(())
    }

    fn write_refusals(&self, f: &mut fmt::Formatter<'_>, now: u64) -> fmt::Result {
        for refusal in self.refused_handshakes.iter().take(SHOWN_REFUSALS) {
            let (caller, reason) = (escape(&refusal.caller()), &refusal.reason);
            writeln!(f, "  failed handshake: {caller}: {reason}")?;
            let (count, when) = (refusal.count, ago(refusal.latest, now));
            writeln!(f, "    {count} so far, the last {when}; {}", refusal.cure)?;
        }
        match self.refused_handshakes.len().saturating_sub(SHOWN_REFUSALS) {
            0 => Ok(()),
            more => writeln!(
                f,
                "  failed handshakes of {more} more callers are in `--json`"
            ),
        }
    }

    fn write_details(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.public_key.as_deref();
        writeln!(f, "  public key: {}", key.unwrap_or("(none)"))?;
        writeln!(f, "  listening port: {}", self.listen_port)?;
        if let Some(mark) = self.fwmark {
            writeln!(f, "  fwmark: {mark:#x}")?;
        }
        writeln!(f, "  mtu: {}", self.mtu)?;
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
        write!(f, "{}", self.offload)?;
        writeln!(f, "  handshakes: {}", nonzero(&self.handshakes))?;
        writeln!(f, "  drops: {}", nonzero(&self.drops))
    }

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
        write!(f, ", queues: {}", self.queues)?;
        let losses = [
            ("lost to overflow", self.rx_overflows.iter().sum()),
            ("dropped by the link", self.tx_drops),
        ];
        let mut losses = losses.into_iter().filter(|&(_, count)| count > 0);
        losses.try_for_each(|(how, count)| write!(f, ", {how}: {count}"))?;
        (self.reason.iter()).try_for_each(|reason| write!(f, "\n    {reason}"))
    }
}

impl Display for Directions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (encrypted, decrypted) = (self.encrypted, self.decrypted);
        write!(f, "{encrypted} encrypted, {decrypted} decrypted")
    }
}

fn nonzero(counters: &BTreeMap<String, u64>) -> String {
    let nonzero = counters.iter().filter(|&(_, &count)| count > 0);
    list(nonzero.map(|(name, count)| format!("{name} {count}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::health::{Health, PeerCounts};
    use crate::api::metrics::sample::{self, NOW};

    fn shown(status: &Status) -> String {
        ShownTunnel { status, now: NOW }.to_string()
    }

    #[test]
    fn the_verdict_comes_first() {
        let mut status = sample::status("tw0");
        status.public_key = Some("key".into());
        status.refused_handshakes = vec![sample::refusal(Some(1)), sample::refusal(None)];
        status.refused_handshakes[0].name = Some("a\x1b[2J".into());
        let peers = PeerCounts {
            peers: 2,
            connected_peers: 1,
            ..PeerCounts::default()
        };
        status.health = Some(Health::of(&status, peers, NOW));
        let expected = r"
  status: degraded: handshakes fail with peer a\u{1b}[2J at 192.0.2.9:7
  fast share: 47.4% of packets
  why not fast: on wan0, the kernel path is faster than copy mode
  peers: 1 of 2 connected
  failed handshake: peer a\u{1b}[2J at 192.0.2.9:7: it is wrong
    3 so far, the last 0 s ago; mend it
  failed handshake: 192.0.2.9:7: it is wrong
    3 so far, the last 0 s ago; mend it
  public key: key
";
        assert!(
            shown(&status).starts_with(&expected[1..]),
            "{}",
            shown(&status)
        );
    }

    #[test]
    fn offload_has_the_reasons_for_the_kernel_path() {
        let mut status = sample::offloading("tw0");
        status.offload.rules[1].rule = "a\x1b[2J".into();
        let expected = r"
  offloaded flows: 24 of 262144
  kernel path by reason, estimated: new_flow 25, rule 90
    60 since the rules last changed, because `limit` in `nft` chain `inet test between`, handle 7 keeps state
    26 since the rules last changed, because a\u{1b}[2J
  handshakes: ";
        assert!(shown(&status).contains(expected), "{}", shown(&status));

        status.offload.unavailable = Some("no ctnetlink".into());
        let expected = "decrypted\n  offload: unavailable: no ctnetlink\n  handshakes: ";
        assert!(shown(&status).contains(expected), "{}", shown(&status));
    }

    #[test]
    fn a_gateway_from_before_offload_is_still_shown() {
        let text = shown(&sample::status("tw0"));
        assert!(
            text.starts_with("  fast share: 47.4% of packets\n"),
            "{text}"
        );
        assert!(text.contains("21 decrypted\n  handshakes: "), "{text}");
    }
}
