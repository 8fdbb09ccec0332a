//! A gateway whose conntrack, XDP map and clock are plain values.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tightwire_dataplane::TcpSide;
use tightwire_engine_rig::*;
use tightwire_offload::conntrack::{Entry, IPS_SEEN_REPLY, Tcp, TcpState, Timeouts, Update};
use tightwire_offload::{Device, Devices, Kernel, Offloader, Role, Sample, SlowReason, XdpPermit};
use tightwire_packet::{Transport, Tuple};
use tightwire_protocol::Instant;

pub const TUN_DEVICE: u32 = 9;
pub const TIMEOUTS: Timeouts = Timeouts {
    udp: Duration::from_secs(30),
    udp_stream: Duration::from_secs(120),
    syn_sent: Duration::from_secs(90),
    established: Duration::from_secs(1000),
    fin_wait: Duration::from_secs(100),
    close_wait: Duration::from_secs(60),
    time_wait: Duration::from_secs(110),
    close: Duration::from_secs(10),
};

pub struct Tracked {
    pub entry: Entry,
    pub expires: Instant,
    pub is_liberal: bool,
}

#[derive(Default)]
pub struct FakeKernel {
    pub now: Instant,
    /// By reply tuple.
    pub entries: HashMap<Tuple, Tracked>,
    replies: HashMap<Tuple, Tuple>,
    pub permits: HashMap<(Tuple, u32), XdpPermit>,
    pub epoch: u32,
    pub has_backlog: bool,
    pub have_rules_changed: bool,
    pub requests: usize,
    /// What a packet does to the entry just before the next update reaches it.
    pub before_update: Option<fn(&mut Tracked)>,
    /// A segment refreshes the established entry after the next update has set the time-out, and
    /// before it sets the state.
    pub segment_races_next_update: bool,
}

impl FakeKernel {
    fn find(&mut self, tuple: Tuple) -> Option<&mut Tracked> {
        self.requests += 1;
        let tracked = self
            .entries
            .get_mut(self.replies.get(&tuple).unwrap_or(&tuple))?;
        (self.now < tracked.expires).then_some(tracked)
    }
}

impl Kernel for FakeKernel {
    fn now(&self) -> Instant {
        self.now
    }

    fn rules_held_at(&mut self, _: Instant) -> bool {
        !self.have_rules_changed
    }

    fn has_backlog(&mut self, _: u32) -> bool {
        self.has_backlog
    }

    fn entry(&mut self, tuple: Tuple) -> io::Result<Option<Entry>> {
        let now = self.now;
        Ok(self.find(tuple).map(|it| Entry {
            timeout: Duration::from_secs(it.expires.saturating_duration_since(now).as_secs()),
            ..it.entry
        }))
    }

    fn update_entry(&mut self, original: Tuple, update: Update) -> io::Result<()> {
        let (now, change) = (self.now, self.before_update.take());
        let segment_races = std::mem::take(&mut self.segment_races_next_update);
        let tracked = self.find(original).ok_or(io::ErrorKind::NotFound)?;
        if let Some(change) = change {
            change(tracked);
        }
        tracked.expires = update.timeout.map_or(tracked.expires, |it| now + it);
        if segment_races {
            tracked.expires = now + TIMEOUTS.established;
        }
        tracked.entry.status = update.status.unwrap_or(tracked.entry.status);
        tracked.is_liberal |= update.makes_liberal;
        if let Some((tcp, state)) = tracked.entry.tcp.as_mut().zip(update.tcp_state) {
            tcp.state = state.0;
        }
        Ok(())
    }

    fn timeouts(&mut self) -> Timeouts {
        TIMEOUTS
    }

    fn permit(&mut self, tuple: Tuple, input: u32, permit: XdpPermit) -> io::Result<()> {
        self.permits.insert((tuple, input), permit);
        Ok(())
    }

    fn revoke(&mut self, tuple: Tuple, input: u32) {
        assert!(self.permits.remove(&(tuple, input)).is_some());
    }

    fn set_epoch(&mut self, epoch: u32) {
        self.epoch = epoch;
    }
}

/// The original and the reply tuple of a masqueraded flow from a host behind A to one behind B.
pub type Flow = [Tuple; 2];

pub fn flow(transport: Transport, client: u8, number: u32) -> Flow {
    let at = |side, number, port| SocketAddr::new(host(side, TUNNEL, Family::V4, number), port);
    let original = Tuple {
        transport,
        source: at(A, client, number as u16),
        destination: at(B, 10, 80 + (number >> 16) as u16),
    };
    let source = at(B, client + 100, number as u16);
    [original, Tuple { source, ..original }.inverse()]
}

/// Site B of the rig.
pub struct Host {
    pub rig: Rig,
    pub kernel: FakeKernel,
    pub offloader: Offloader,
}

impl Host {
    pub fn new() -> Self {
        let mut rig = Rig::connected(Setup::default());
        rig.sites[B].route(1500, |routing| routing.forwarding.is_filtered = true);
        let secret = [1_u64, 2, 3, 4].map(|it| it.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let table = rig.sites[B]
            .handle
            .take_flow_writer(secret, Waker::noop().clone(), drop);
        let mut offloader = Offloader::new(table.unwrap(), Arc::default());
        let mut kernel = FakeKernel {
            now: rig.now,
            ..FakeKernel::default()
        };
        let port = Role::Port {
            takes_plaintext: true,
            takes_messages: true,
            sends: true,
        };
        let tunnel = Role::Tunnel {
            id: TUNNEL,
            listen_port: FIRST_PORT,
            mark: 0,
            forwards: true,
        };
        let roles = [(LAN_DEVICE, port), (WAN_DEVICE, port), (TUN_DEVICE, tunnel)];
        let device = |(index, role)| {
            (
                index,
                Device {
                    name: format!("dev{index}"),
                    role,
                    is_bridged: false,
                },
            )
        };
        offloader.set_devices(Devices(roles.map(device).into()), &mut kernel);
        offloader.set_rules(Some(Arc::default()), &mut kernel);
        kernel.now += Duration::from_secs(10);
        Self {
            rig,
            kernel,
            offloader,
        }
    }

    /// Gives the flow an answered conntrack entry.
    pub fn track(&mut self, tuples: Flow) -> &mut Tracked {
        let side = TcpSide {
            scale: Some(2),
            has_sent_fin: false,
        };
        let tcp = (tuples[0].transport == Transport::Tcp).then_some(Tcp {
            state: TcpState::Established,
            sides: [side; 2],
        });
        let entry = Entry {
            id: 1,
            tuples,
            status: IPS_SEEN_REPLY,
            mark: 0,
            timeout: Duration::ZERO,
            has_extension: false,
            tcp,
        };
        let tracked = Tracked {
            entry,
            expires: self.kernel.now + tcp.map_or(TIMEOUTS.udp, |_| TIMEOUTS.established),
            is_liberal: false,
        };
        self.kernel.replies.insert(tuples[0], tuples[1]);
        self.kernel
            .entries
            .entry(tuples[1])
            .insert_entry(tracked)
            .into_mut()
    }

    pub fn tracked(&mut self, flow: Flow) -> &mut Tracked {
        self.kernel.entries.get_mut(&flow[1]).unwrap()
    }

    /// A packet that Linux has just forwarded: in direction 0 to the LAN, and in 1 to the tunnel.
    pub fn sample_of(&self, flow: Flow, direction: usize) -> Sample {
        let devices = [TUN_DEVICE, LAN_DEVICE];
        Sample {
            at: self.kernel.now,
            input: Some(devices[direction]),
            output: Some(devices[1 - direction]),
            mac: HOST_MAC,
            dscp: 0,
            tuple: Some(flow[1 - direction].inverse()),
            is_mid_flow: true,
            weight: 2,
        }
    }

    pub fn handle(&mut self, sample: Sample) {
        self.offloader.handle_sample(&sample, &mut self.kernel);
    }

    /// Waits 5 ms, and samples the direction.
    pub fn sample(&mut self, flow: Flow, direction: usize) {
        self.wait_ms(5);
        self.handle(self.sample_of(flow, direction));
    }

    /// Tracks the flow, and samples it until it is in the table.
    pub fn add(&mut self, flow: Flow) {
        self.track(flow);
        (0..2).for_each(|_| self.sample(flow, 0));
    }

    pub fn wait_ms(&mut self, millis: u64) {
        let end = self.kernel.now + Duration::from_millis(millis);
        loop {
            while self.offloader.work(&mut self.kernel) {}
            match self.offloader.next_work().filter(|&due| due <= end) {
                Some(due) => self.kernel.now = due,
                None => return self.kernel.now = end,
            }
        }
    }

    /// For each direction `None` if it is fast. The whole is `None` if the flow is not listed.
    pub fn reasons(&self, flow: Flow) -> Option<[Option<SlowReason>; 2]> {
        let mut reports = self.offloader.reports(0..1 << 18);
        let report = reports.find(|it| it.directions[0].tuple == flow[0])?;
        let reasons = report.directions.map(|it| it.refusal.map(|it| it.reason));
        let permit = self.kernel.permits.get(&(flow[1], LAN_DEVICE));
        assert_eq!(
            permit.is_some_and(|it| it.epoch == self.kernel.epoch),
            reasons[1].is_none()
        );
        Some(reasons)
    }

    pub fn packets(&self, reason: SlowReason) -> u64 {
        self.offloader.summary().tunnels[0].kernel_packets[reason as usize]
    }
}

pub const FAST: Option<[Option<SlowReason>; 2]> = Some([None; 2]);
pub const WAITING: Option<[Option<SlowReason>; 2]> = Some([Some(SlowReason::NewFlow); 2]);
