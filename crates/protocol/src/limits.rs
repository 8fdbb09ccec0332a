//! Every limit of the protocol. The values are those of Linux unless a comment gives a reason.

use std::time::Duration;

/// A sender rekeys after this many messages.
pub(crate) const REKEY_AFTER_MESSAGES: u64 = 1 << 60;
/// The first counter that is neither sent nor accepted. wireguard-go's value, below Linux's.
pub(crate) const REJECT_AFTER_MESSAGES: u64 = u64::MAX - (1 << 13);
/// How far a counter may lie behind the highest one seen.
pub const REPLAY_WINDOW: u64 = 8128;

/// The initiator rekeys when it sends with a keypair this old.
pub const REKEY_AFTER_TIME: Duration = Duration::from_secs(120);
/// The initiator rekeys when it receives with a keypair this old.
pub(crate) const REKEY_AFTER_TIME_RECEIVING: Duration = Duration::from_secs(165);
/// The initiator stops sending at this age. The responder's keypair is older by the response's
/// transit time, and data takes time too, so the last packets would otherwise arrive expired.
pub(crate) const INITIATOR_SEND_TIME: Duration = Duration::from_secs(170);
/// A keypair this old is refused in both directions.
pub const REJECT_AFTER_TIME: Duration = Duration::from_secs(180);
/// All keys are wiped this long after the last handshake derived any.
pub const ERASE_AFTER_TIME: Duration = Duration::from_secs(540);

/// The minimum time from our last initiation or response to our next initiation.
pub const REKEY_TIMEOUT: Duration = Duration::from_secs(5);
/// Received data is acknowledged within this time.
pub(crate) const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(10);
/// A new handshake starts if sent data gets no answer for this long.
pub(crate) const NEW_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);
/// Random delay that keeps two peers from initiating in step (`REKEY_TIMEOUT_JITTER_MAX_JIFFIES`).
pub(crate) const MAX_JITTER: Duration = Duration::from_millis(333);
/// Unanswered initiations before we give up.
pub(crate) const MAX_INITIATIONS: u32 = 20;
/// The least time between two initiations that we accept from one peer.
pub(crate) const MIN_INITIATION_INTERVAL: Duration = Duration::from_millis(20);

// The limits for liveness probes and failover are Tightwire's own. They undercut `REKEY_TIMEOUT`,
// so they apply only where configured. Peers enforce only `MIN_INITIATION_INTERVAL`.

/// With probing on, a peer is probed this long after the last handshake.
pub const PROBE_INTERVAL: Duration = REKEY_TIMEOUT;
/// A peer is probed sooner if data sent to it gets no answer for this long.
pub(crate) const PROBE_AFTER_SILENCE: Duration = Duration::from_secs(1);
/// Replaces [`REKEY_TIMEOUT`] for probes and failover. With jitter it is about a second, which
/// exceeds a round trip by satellite.
pub(crate) const QUICK_TIMEOUT: Duration = Duration::from_millis(700);
/// Replaces [`REKEY_TIMEOUT`] for probes to a dead peer.
pub(crate) const DEAD_TIMEOUT: Duration = Duration::from_secs(2);
/// A silent peer is dead after this many unanswered probes.
pub(crate) const PROBES_IF_SILENT: u32 = 3;
/// A peer whose data still arrives gets more probes, since it may only be overloaded.
pub(crate) const PROBES_IF_HEARD: u32 = 6;
/// Added to the timestamps of the first initiations after a takeover. The peer ignores them until a
/// timestamp exceeds the last one from the other machine, whose clock may be ahead. Timestamps
/// never fall, so the last four entries only give the network time to learn the moved address.
pub(crate) const TAKEOVER_CLOCK_OFFSETS: [Duration; 7] = [
    Duration::ZERO,
    Duration::from_secs(5),
    Duration::from_secs(60),
    Duration::ZERO,
    Duration::ZERO,
    Duration::ZERO,
    Duration::ZERO,
];

/// A probe on request waits this long after our last initiation, since a peer ignores one that
/// follows too closely.
pub const MIN_PROBE_SPACING: Duration = Duration::from_millis(100);

/// Callers that are remembered for each kind of refused handshake.
pub const MAX_REFUSALS: usize = 16;
/// A caller is listed for this long after its last refused handshake.
pub const REFUSAL_LIFETIME: Duration = Duration::from_secs(15 * 60);
/// How often the refusals of one caller are announced.
pub(crate) const REFUSAL_REPEAT_INTERVAL: Duration = Duration::from_secs(10 * 60);
/// Unconfirmed responses in a row that count as a fault. One alone is ordinary loss.
pub(crate) const MAX_UNCONFIRMED_RESPONSES: u32 = 2;
/// A peer's recent loss covers between one and two of these periods.
pub(crate) const LOSS_PERIOD: Duration = Duration::from_secs(30);

/// The caller reports an [`Activity`](crate::Activity) at most this long after the traffic.
pub const MAX_ACTIVITY_DELAY: Duration = Duration::from_millis(100);
/// How often continued traffic repeats its request for a handshake. A repeat only resets the count
/// of initiations, so any value well below the time to give up will do.
pub(crate) const WANT_HANDSHAKE_INTERVAL: Duration = Duration::from_secs(1);

/// The handshake queue's capacity for messages without a cookie, and again for messages with one.
/// Further messages are dropped.
pub const HANDSHAKE_QUEUE_LEN: usize = 4096;
/// The capacity grows by two for each peer, up to what a fast core can answer in time.
pub(crate) const MAX_HANDSHAKE_QUEUE_LEN: usize = 32_768;
/// A message that has waited longer is dropped: its sender retransmits before an answer arrives.
pub(crate) const MAX_HANDSHAKE_WAIT: Duration = Duration::from_millis(4500);
/// Cookie replies that count as the work of one handshake.
pub(crate) const COOKIES_PER_HANDSHAKE: usize = 16;
/// Initiations that we send between two calls of `handle_timeout`. Computing thousands at once
/// would leave their responses in the queue until they were stale.
pub(crate) const INITIATION_BURST: u32 = 8;
/// With this many queued messages, a tunnel is under load and demands cookies.
pub const LOAD_THRESHOLD: usize = HANDSHAKE_QUEUE_LEN / 8;
/// How long a tunnel stays under load after its queue has shrunk.
pub(crate) const UNDER_LOAD_AFTER_TIME: Duration = Duration::from_secs(1);
/// How long the secret from which we derive cookies is used.
pub(crate) const COOKIE_SECRET_MAX_AGE: Duration = Duration::from_secs(120);
/// How long we use a cookie that a peer gave us.
pub(crate) const COOKIE_LIFETIME: Duration = Duration::from_secs(115);
/// Under load, each source gets one handshake in this time: 20 a second.
pub(crate) const SOURCE_INTERVAL: Duration = Duration::from_millis(50);
/// Handshakes that an idle source may send at once (Linux's `PACKETS_BURSTABLE`).
pub(crate) const SOURCE_BURST: u32 = 5;
/// SourceAddresses that the rate limiter tracks. Further sources are refused until entries expire.
pub(crate) const MAX_SOURCES: usize = 65_536;

/// Packets that may wait for one peer's handshake. A further packet replaces the oldest.
pub const MAX_STAGED_PACKETS: usize = 128;
/// Bytes that may wait for all peers together: two full-sized packets each for 10,000 peers. Once
/// half is in use, a peer gets no more than two.
pub(crate) const MAX_STAGED_BYTES: usize = 32 << 20;
