//! What makes a tunnel healthy. `show`, `top` and `health` all give this verdict.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::status::{Liveness, Loss, Peer, Status};
use crate::text::escape;

/// A peer is lossy from this share on. TCP loses less than that while it fills a link.
const LOSSY_SHARE: f64 = 0.05;
/// Fewer packets than this say too little about the loss.
const LOSSY_SAMPLE: u64 = 100;
/// A peer that still tries to connect does so every five seconds.
const REFUSAL_SECONDS: u64 = 30;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Health {
    pub healthy: bool,
    /// One short clause for each reason why the tunnel is not healthy.
    pub problems: Vec<String>,
    #[serde(flatten)]
    pub peers: PeerCounts,
}

/// These count all peers, whichever the status lists.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct PeerCounts {
    pub peers: usize,
    /// The peers that have a session, and are not silent.
    pub connected_peers: usize,
    pub silent_peers: usize,
    pub lossy_peers: usize,
}

impl Loss {
    pub fn is_high(&self) -> bool {
        self.recent_expected >= LOSSY_SAMPLE && self.recent_share() >= Some(LOSSY_SHARE)
    }
}

impl Peer {
    pub fn is_lossy(&self) -> bool {
        self.loss.is_some_and(|loss| loss.is_high())
    }
}

impl Health {
    /// Neither an idle peer nor a stranger who calls makes a tunnel unhealthy.
    pub fn of(status: &Status, peers: PeerCounts, unix_time: u64) -> Self {
        let of_tunnel = [
            (status.public_key.is_none(), "it has no private key"),
            (!status.missing_routes.is_empty(), "a route is missing"),
            (
                !status.missing_addresses.is_empty(),
                "an address is missing",
            ),
            (
                status.multipath == Some(Liveness::Dead) && !status.standby,
                "it is a dead multipath member",
            ),
        ];
        let of_tunnel = of_tunnel.into_iter().filter(|it| it.0);
        let mut problems = Vec::from_iter(of_tunnel.map(|it| it.1.to_owned()));

        let refusals = status.refused_handshakes.iter();
        let refused = refusals.filter(|it| it.is_peer && it.latest + REFUSAL_SECONDS >= unix_time);
        let mut refused = Vec::from_iter(refused);
        refused.sort_by_key(|it| &it.public_key);
        refused.dedup_by_key(|it| &it.public_key);
        problems.extend(match refused[..] {
            [] => None,
            [only] => Some(format!("handshakes fail with {}", only.caller())),
            _ => Some(format!("handshakes fail with {} peers", refused.len())),
        });

        let find = |is_it: fn(&Peer) -> bool| status.peers.iter().find(|peer| is_it(peer));
        problems.extend(
            match (peers.silent_peers, find(|it| it.silent_since.is_some())) {
                (0, _) => None,
                (1, Some(peer)) if !refused.is_empty() && status.refusal_of(peer).is_some() => None,
                (1, Some(peer)) => Some(format!("peer {} does not answer", peer.title())),
                (1, None) => Some("1 peer does not answer".into()),
                (count, _) => Some(format!("{count} peers do not answer")),
            },
        );
        problems.extend(match (peers.lossy_peers, find(Peer::is_lossy)) {
            (0, _) => None,
            (1, Some(peer)) => {
                let percent = 100.0 * peer.recent_loss().unwrap_or(0.0);
                Some(format!(
                    "{percent:.0}% of the packets from peer {} are lost",
                    peer.title()
                ))
            }
            (1, None) => Some("packets from 1 peer are lost".into()),
            (count, _) => Some(format!("packets from {count} peers are lost")),
        });
        Self {
            healthy: problems.is_empty(),
            problems,
            peers,
        }
    }
}

impl Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.healthy {
            true => f.write_str("healthy"),
            false => write!(f, "degraded: {}", escape(&self.problems.join("; "))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::metrics::sample;

    fn verdict(status: &Status, silent_peers: usize, lossy_peers: usize) -> String {
        let peers = PeerCounts {
            silent_peers,
            lossy_peers,
            ..PeerCounts::default()
        };
        Health::of(status, peers, sample::NOW).to_string()
    }

    #[test]
    fn one_failing_peer_is_named_and_several_are_counted() {
        let mut status = sample::status("tw0");
        status.public_key = Some("key".into());
        assert_eq!(verdict(&status, 0, 0), "healthy");
        (status.peers[0].silent_since, status.peers[1].loss) = (Some(1), sample::loss(30, 100));
        assert_eq!(
            verdict(&status, 1, 1),
            "degraded: peer site-0 does not answer; 30% of the packets from peer site-1 are lost"
        );
        assert_eq!(verdict(&status, 7, 0), "degraded: 7 peers do not answer");
    }

    #[test]
    fn only_a_peer_that_is_still_refused_counts() {
        let mut status = sample::status("tw0");
        status.public_key = Some("key".into());
        status.refused_handshakes = vec![sample::refusal(None)];
        assert_eq!(verdict(&status, 0, 0), "healthy");
        status.refused_handshakes = vec![sample::refusal(Some(0)); 2];
        status.peers[0].silent_since = Some(1);
        assert_eq!(
            verdict(&status, 1, 0),
            "degraded: handshakes fail with peer site-0 at 192.0.2.9:7"
        );
        (status.refused_handshakes.iter_mut()).for_each(|it| it.latest -= 60);
        assert_eq!(verdict(&status, 0, 0), "healthy");
    }

    #[test]
    fn loss_is_high_only_in_a_large_enough_sample() {
        let is_high = |(lost, of)| sample::loss(lost, of).unwrap().is_high();
        assert_eq!(
            [(5, 100), (4, 100), (50, 99)].map(is_high),
            [true, false, false]
        );
    }
}
