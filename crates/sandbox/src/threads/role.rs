//! What a thread may do. Linux keeps capabilities and system-call filters for each thread.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::OnceLock;

use rustix::process::geteuid;
use rustix::thread::{CapabilitySet as Set, capabilities, set_capabilities, set_no_new_privs};
use tightwire_sys::{Context, Error};

use super::filter::Filter;

/// While all memory is locked, a thread without this could map no more.
const ALWAYS: Set = Set::IPC_LOCK;
/// For AF_XDP sockets, the XDP program's maps and attachments, and legacy iptables.
const FOR_PORTS: Set = Set::NET_RAW.union(Set::BPF);
const FOR_OTHERS_FILES: Set = Set::DAC_OVERRIDE.union(Set::DAC_READ_SEARCH);

static FIRST_REFUSAL: OnceLock<String> = OnceLock::new();

#[derive(Clone, Copy)]
pub struct Role {
    /// At most. It gains none.
    capabilities: Set,
    /// Without one, the programs that it runs as root get all of root's capabilities back.
    filter: Option<Filter>,
}

impl Role {
    /// A lane or a worker. It works on the descriptors that it is given.
    pub const PACKETS: Self = Self::new(ALWAYS, Some(Filter::Packets));
    /// It needs no privilege.
    pub const PLAIN: Self = Self::new(ALWAYS, Some(Filter::NoPrograms));
    /// It runs hooks, which may need anything.
    pub const HOOKS: Self = Self::new(Set::all(), None);
    /// It reads and saves the files of any owner, removes tunnels, and may have to run resolvconf.
    pub const KEEPER: Self = Self::new(
        (ALWAYS.union(Set::NET_ADMIN).union(FOR_OTHERS_FILES)).union(Set::CHOWN.union(Set::FOWNER)),
        None,
    );

    const fn new(capabilities: Set, filter: Option<Filter>) -> Self {
        Self {
            capabilities,
            filter,
        }
    }

    /// It binds NICs, or looks at their firewall.
    pub fn of_ports() -> Self {
        let capabilities = ALWAYS | Set::NET_ADMIN | FOR_PORTS;
        Self::new(capabilities, Some(Filter::NoPrograms)).with_access_to("/proc")
    }

    /// It changes routes and listen ports, runs `nft`, and starts the thread that binds NICs.
    pub fn of_control(has_ports: bool) -> Self {
        let mut capabilities = ALWAYS | Set::NET_ADMIN | Set::NET_BIND_SERVICE;
        capabilities.set(FOR_PORTS, has_ports);
        Self::new(capabilities, Some(Filter::Programs))
    }

    /// Root needs nothing more for a directory of its own.
    pub fn with_access_to(mut self, directory: impl AsRef<Path>) -> Self {
        let is_roots = directory.as_ref().metadata().is_ok_and(|it| it.uid() == 0);
        if !(is_roots && geteuid().is_root()) {
            self.capabilities |= FOR_OTHERS_FILES;
        }
        self
    }

    /// For good, on this thread and on those that it starts. Where Linux refuses, the thread goes
    /// on, and [`first_refusal`](Self::first_refusal) tells. This does not log, since the log
    /// starts threads too.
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
            let kept = self.kept_of(sets.permitted);
            sets.effective &= kept;
            sets.permitted &= kept;
            sets.inheritable &= kept;
            set_capabilities(None, sets)
        });
        dropped.to("give up a thread's capabilities").map_err(|it| {
            it.with_cure("allow the system call capset, or start with no more than are needed")
        })
    }

    fn kept_of(self, held: Set) -> Set {
        // An older container runtime cannot grant CAP_BPF, for which this stands in.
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
        let keeps = |role: Role, held| role.kept_of(held).contains(Set::SYS_ADMIN);
        assert!(keeps(Role::of_control(true), without_bpf));
        assert!(!keeps(Role::of_control(true), Set::all()));
        assert!(!keeps(Role::of_control(false), without_bpf));
        assert!(!keeps(Role::PACKETS, without_bpf));
    }
}
