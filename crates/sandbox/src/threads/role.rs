//! What a thread may do. Linux keeps capabilities and system-call filters for each thread.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::OnceLock;

use rustix::process::geteuid;
use rustix::thread::{CapabilitySet as Set, capabilities, set_capabilities, set_no_new_privs};
use tightwire_sys::{Context, Error};

use super::filter::Filter;

/// While `mlockall` is in force, a thread without CAP_IPC_LOCK could map no more memory.
const ALWAYS: Set = Set::IPC_LOCK;
/// For AF_XDP sockets, the XDP program's maps and attachments, and legacy iptables.
const FOR_PORTS: Set = Set::NET_RAW.union(Set::BPF);
const FOR_OTHERS_FILES: Set = Set::DAC_OVERRIDE.union(Set::DAC_READ_SEARCH);

static FIRST_REFUSAL: OnceLock<String> = OnceLock::new();

#[derive(Clone, Copy)]
pub struct Role {
    /// An upper bound: a thread never gains a capability.
    capabilities: Set,
    /// A filter also sets no_new_privs. Without one, root's children regain all capabilities.
    filter: Option<Filter>,
}

impl Role {
    /// For lanes and workers, which only use the descriptors that they are given.
    pub const PACKETS: Self = Self::new(ALWAYS, Some(Filter::Packets));
    /// For threads that need no privilege.
    pub const PLAIN: Self = Self::new(ALWAYS, Some(Filter::NoExec));
    /// For the supervisor. Hooks may need anything, and the program that it starts in a restart can
    /// have no more than the supervisor has kept.
    pub const SUPERVISOR: Self = Self::new(Set::all(), None);

    const fn new(capabilities: Set, filter: Option<Filter>) -> Self {
        Self {
            capabilities,
            filter,
        }
    }

    /// For a thread that only reads the firewall's rules.
    pub fn of_rules() -> Self {
        let capabilities = ALWAYS | Set::NET_ADMIN | Set::NET_RAW;
        Self::new(capabilities, Some(Filter::NoExec)).with_access_to("/proc")
    }

    /// For the threads that bind NICs, or look for the hooks that the fast path would skip.
    pub fn of_ports() -> Self {
        let capabilities = ALWAYS | Set::NET_ADMIN | FOR_PORTS;
        Self::new(capabilities, Some(Filter::NoExec)).with_access_to("/proc")
    }

    /// For the control thread: it changes routes and ports, runs `nft`, and starts the bind thread.
    pub fn of_control(has_ports: bool) -> Self {
        let mut capabilities = ALWAYS | Set::NET_ADMIN | Set::NET_BIND_SERVICE;
        capabilities.set(FOR_PORTS, has_ports);
        Self::new(capabilities, Some(Filter::WithExec))
    }

    /// Adds the capabilities that override file permissions, unless we are root and own
    /// `directory`.
    pub fn with_access_to(mut self, directory: impl AsRef<Path>) -> Self {
        let is_owned_by_root = directory.as_ref().metadata().is_ok_and(|it| it.uid() == 0);
        if !(is_owned_by_root && geteuid().is_root()) {
            self.capabilities |= FOR_OTHERS_FILES;
        }
        self
    }

    /// Restricts this thread and its future children, irreversibly. If the kernel refuses, the
    /// thread continues, and [`first_refusal`](Self::first_refusal) has the error. Nothing is
    /// logged here, because the logger itself starts threads.
    pub fn assume(self) {
        let outcomes = [self.drop_capabilities(), self.install_filter()];
        for error in outcomes.into_iter().filter_map(Result::err) {
            FIRST_REFUSAL.get_or_init(|| error.to_line());
        }
    }

    pub fn first_refusal() -> Option<&'static str> {
        FIRST_REFUSAL.get().map(String::as_str)
    }

    fn drop_capabilities(self) -> Result<(), Error> {
        let dropped = capabilities(None).and_then(|mut sets| {
            let kept = self.retained(sets.permitted);
            sets.effective &= kept;
            sets.permitted &= kept;
            sets.inheritable &= kept;
            set_capabilities(None, sets)
        });
        dropped.to("give up a thread's capabilities").map_err(|it| {
            it.with_cure("allow the system call capset, or start with no more than are needed")
        })
    }

    fn retained(self, held: Set) -> Set {
        // Older container runtimes cannot grant CAP_BPF, so CAP_SYS_ADMIN stands in for it.
        match self.capabilities.contains(Set::BPF) && !held.contains(Set::BPF) {
            true => held & (self.capabilities | Set::SYS_ADMIN),
            false => held & self.capabilities,
        }
    }

    fn install_filter(self) -> Result<(), Error> {
        let Some(filter) = self.filter else {
            return Ok(());
        };
        let installed = set_no_new_privs(true).map_err(Into::into);
        let installed = installed.and_then(|()| filter.install());
        installed
            .to("filter a thread's system calls")
            .map_err(|it| {
                it.with_cure(
                    "use a kernel with CONFIG_SECCOMP_FILTER, and allow the system call seccomp \
                  (SystemCallFilter=seccomp)",
                )
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sys_admin_stays_only_where_it_stands_in_for_bpf() {
        let without_bpf = Set::all() - Set::BPF;
        let keeps = |role: Role, held| role.retained(held).contains(Set::SYS_ADMIN);
        assert!(keeps(Role::of_control(true), without_bpf));
        assert!(!keeps(Role::of_control(true), Set::all()));
        assert!(!keeps(Role::of_control(false), without_bpf));
        assert!(!keeps(Role::PACKETS, without_bpf));
    }
}
