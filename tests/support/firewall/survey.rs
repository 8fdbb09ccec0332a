//! Runs the firewall survey on a throw-away host with two devices, `lan0` and `wan0`.

use std::task::Waker;

use rustix::thread::{
    CapabilitySet, CapabilitySets, Gid, Uid, set_capabilities, set_keep_capabilities,
    set_thread_gid, set_thread_groups, set_thread_uid,
};
use tightwire_host::firewall::{FilterHook, Place, Watch};
use tightwire_host::netlink::Netlink;
use tightwire_sys::{EventFd, PollSet};

use crate::TIMEOUT;
use crate::network::Namespace;
use crate::rig::shell;

pub const ROOT: u32 = 0;
pub const NOBODY: u32 = 65534;
pub const GATEWAY: CapabilitySet = CapabilitySet::NET_ADMIN
    .union(CapabilitySet::NET_RAW)
    .union(CapabilitySet::BPF)
    .union(CapabilitySet::PERFMON)
    .union(CapabilitySet::IPC_LOCK);

pub struct Host {
    pub namespace: Namespace,
}

impl Host {
    #[expect(clippy::new_without_default, reason = "it makes a network namespace")]
    pub fn new() -> Self {
        let host = Self {
            namespace: Namespace::new().unwrap(),
        };
        host.run(
            "ip link add lan0 numtxqueues 2 type veth peer wan0 numtxqueues 2
             ip link set lan0 up
             ip link set wan0 up",
        );
        host
    }

    /// Runs a shell script that must succeed.
    pub fn run(&self, script: &str) -> String {
        shell(&self.namespace, script)
    }

    pub fn index(&self, device: &str) -> u32 {
        let link = self
            .namespace
            .enter(|| Ok(Netlink::open()?.link_named(device)?));
        link.unwrap().unwrap().index
    }

    pub fn survey(&self) -> Vec<FilterHook> {
        self.watch(Waker::noop().clone()).take_update().unwrap()
    }

    /// Runs `script`, and then surveys the host.
    pub fn survey_after(&self, script: &str) -> Vec<FilterHook> {
        self.run(script);
        self.survey()
    }

    /// Credentials belong to a thread, so other tests keep theirs.
    pub fn survey_as(&self, user: u32, group: u32, granted: CapabilitySet) -> Vec<FilterHook> {
        let survey = || {
            set_keep_capabilities(true)?;
            set_thread_groups(&[Gid::from_raw(group)])?;
            set_thread_gid(Gid::from_raw(user))?;
            set_thread_uid(Uid::from_raw(user))?;
            let sets = CapabilitySets {
                effective: granted,
                permitted: granted,
                inheritable: CapabilitySet::empty(),
            };
            set_capabilities(None, sets)?;
            Ok(Watch::start(Waker::noop().clone())?.take_update())
        };
        self.namespace.enter(survey).unwrap().unwrap()
    }

    /// Starts a watch. The returned function blocks until the watch reports the expected hooks.
    pub fn follow(&self) -> impl Fn(&[FilterHook]) + use<> {
        let event = EventFd::new().unwrap();
        let watch = self.watch(event.clone().into());
        watch.take_update().unwrap();
        move |expected| {
            let mut poll = PollSet::default();
            let entry = poll.add(&event);
            let mut changes = None;
            while changes.as_deref() != Some(expected) {
                poll.wait(Some(TIMEOUT));
                assert!(
                    poll.is_ready(entry),
                    "got {changes:?}, and not {expected:?}"
                );
                event.clear();
                changes = watch.take_update();
            }
        }
    }

    pub fn watch(&self, waker: Waker) -> Watch {
        self.namespace.enter(|| Ok(Watch::start(waker)?)).unwrap()
    }
}

/// A command that replaces the rule set with `tables` in one transaction. Another table comes first
/// in it, whose many rules make the commit long enough for a reader to run into.
pub fn slow_reload(tables: &str) -> String {
    format!(
        "{{ echo 'flush ruleset; table arp filler {{ chain c {{'; yes counter | head -5000
           echo '}}; }}; {tables}'; }} | nft -f -"
    )
}

pub fn filter_hook(place: Place, what: &str) -> FilterHook {
    FilterHook {
        place,
        is_nat: false,
        allows_offload: false,
        what: what.into(),
    }
}

/// Netfilter's rules on an IP hook, or conntrack.
pub fn offloadable(what: &str) -> FilterHook {
    FilterHook {
        allows_offload: true,
        ..filter_hook(Place::Everywhere, what)
    }
}
