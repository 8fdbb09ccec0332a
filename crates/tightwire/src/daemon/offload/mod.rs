//! The offload thread, which connects the [`Offloader`] to Linux, and its handle.
//!
//! It has a thread of its own so that no number of flows can delay a handshake.

mod event_loop;
mod linux;

use std::sync::{Arc, Mutex, PoisonError};

use crossbeam::channel::{self, Sender};
use event_loop::EventLoop;
use rand::RngExt;
use tightwire_dataplane::{Lanes, MAX_FLOWS};
use tightwire_io::xdp::{OffloadParts, UdpFilter, XdpError};
use tightwire_offload::{Devices, FlowReport, FlowState, Offloader, Summary};
use tightwire_packet::PrefixTable;
use tightwire_ruleset::RuleSet;
use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::{Error, EventFd, prefer_huge_pages};

/// One request lists only this much of the table, so that a long listing does not delay a new rule.
const PLACES_PER_REQUEST: u32 = 8192;

type Job = Box<dyn FnOnce(&mut EventLoop) + Send>;

/// What the handles and the thread share.
#[derive(Default)]
struct Mailbox {
    /// The newest devices, until the thread takes them.
    devices: Option<Devices>,
    summary: Summary,
}

#[derive(Clone)]
pub struct Offload {
    /// Each caller waits for its answer, so this holds at most a job for each client.
    jobs: Sender<Job>,
    waker: Arc<EventFd>,
    mailbox: Arc<Mutex<Mailbox>>,
    udp_filter: Option<UdpFilter>,
}

impl Offload {
    /// Without `parts` there is no thread, and the summary says why.
    pub fn start(
        parts: Result<OffloadParts, XdpError>,
        lanes: &mut Lanes,
        bypass: Arc<PrefixTable<()>>,
    ) -> Result<Self, Error> {
        let (jobs, queued) = channel::unbounded();
        let mut handle = Self {
            jobs,
            waker: EventFd::new()?,
            mailbox: Arc::default(),
            udp_filter: None,
        };
        handle.mailbox().summary.limit = MAX_FLOWS;
        match parts {
            Err(error) => {
                tracing::warn!("no flow can be offloaded past a firewall: {error}");
                handle.mailbox().summary.unavailable = Some(error.to_string());
            }
            Ok(parts) => {
                let waker = Arc::clone(&handle.waker);
                let table = lanes.take_flow_writer(
                    rand::rng().random(),
                    Arc::clone(&waker).into(),
                    prefer_huge_pages,
                );
                let offloader = Offloader::new(table.expect("there is one offload thread"), bypass);
                handle.udp_filter = Some(parts.udp_filter);
                let mailbox = Arc::clone(&handle.mailbox);
                let event_loop = EventLoop::new(offloader, parts.permits, parts.sampler, mailbox);
                threads::spawn("offload", Role::of_ports(), move || {
                    event_loop.run(&queued, waker)
                })?;
            }
        }
        Ok(handle)
    }

    /// Ends all permits. Without devices, the thread only sleeps.
    pub fn set_devices(&self, devices: Devices) {
        self.mailbox().devices = Some(devices);
        self.waker.notify();
    }

    /// Returns once all flows are back on the kernel path, and conntrack knows of their last packets.
    pub fn stop(&self) {
        self.set_devices(Devices::default());
        self.call(EventLoop::follow_devices);
    }

    /// The flows for the next process. Waits for the offload thread.
    pub fn export(&self) -> Vec<FlowState> {
        self.call(|it| it.offloader().export()).unwrap_or_default()
    }

    /// The flows are added when the thread next gets devices.
    pub fn import(&self, flows: Vec<FlowState>) {
        self.call(|it| it.import(flows));
    }

    /// The filter for the tunnels' UDP sockets.
    pub fn udp_filter(&self) -> Option<&UdpFilter> {
        self.udp_filter.as_ref()
    }

    pub fn summary(&self) -> Summary {
        self.mailbox().summary.clone()
    }

    /// Waits for the offload thread.
    pub fn flows(&self) -> Vec<FlowReport> {
        let list = |first: u32| {
            let places = first..first + PLACES_PER_REQUEST;
            self.call(move |it| Vec::from_iter(it.offloader().reports(places)))
        };
        let firsts = (0..MAX_FLOWS as u32).step_by(PLACES_PER_REQUEST as usize);
        firsts.map_while(list).flatten().collect()
    }

    /// The present rules. Waits for the offload thread, which may have to read them.
    pub fn rules(&self) -> Result<Arc<RuleSet>, String> {
        let rules = self.call(EventLoop::present_rules);
        rules.unwrap_or_else(|| Err(self.summary().unavailable.unwrap_or_default()))
    }

    /// Returns `None` if there is no thread.
    fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut EventLoop) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = channel::bounded(1);
        self.jobs
            .send(Box::new(move |it| _ = reply.send(job(it))))
            .ok()?;
        self.waker.notify();
        answer.recv().ok()
    }

    fn mailbox(&self) -> std::sync::MutexGuard<'_, Mailbox> {
        self.mailbox.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
