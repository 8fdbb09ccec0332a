//! The threads' seccomp filters.
//!
//! A refused call fails instead of killing the process: a newer C library may try a new system call
//! first, and falls back to the old one on ENOSYS.

use std::collections::BTreeMap;
use std::ffi::c_long;
use std::{env, io, process};

use seccompiler::{
    BackendError, BpfProgram, SeccompAction as Action, SeccompCmpArgLen, SeccompCmpOp as Test,
    SeccompCondition, SeccompFilter, SeccompRule, sock_filter,
};

/// The system calls that lanes and workers may make with any arguments.
const PACKET_CALLS: &[c_long] = &[
    // Packets, eventfds and socket counters.
    libc::SYS_read,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_recvfrom,
    libc::SYS_recvmmsg,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
    libc::SYS_getsockopt,
    libc::SYS_ppoll,
    libc::SYS_close,
    // Locks, channels, and the clock where the vDSO cannot read it.
    libc::SYS_futex,
    libc::SYS_sched_yield,
    libc::SYS_nanosleep,
    libc::SYS_clock_nanosleep,
    libc::SYS_clock_gettime,
    libc::SYS_gettimeofday,
    // The allocator, which counts CPUs to size its arenas, and the seeds of hash maps.
    libc::SYS_brk,
    libc::SYS_munmap,
    libc::SYS_mremap,
    libc::SYS_madvise,
    libc::SYS_sched_getaffinity,
    libc::SYS_getrandom,
    // Any thread may receive a signal, and a wait is restarted after SIGSTOP.
    libc::SYS_rt_sigreturn,
    libc::SYS_restart_syscall,
    // `abort`, and thread exit.
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigaction,
    libc::SYS_sigaltstack,
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_exit,
    libc::SYS_exit_group,
];

/// Calls that the allocator and backtraces try, but can do without. The last two are for installing
/// the real filter after the debug one.
const OPTIONAL_CALLS: &[c_long] = &[
    libc::SYS_openat,
    libc::SYS_newfstatat,
    libc::SYS_statx,
    libc::SYS_getcwd,
    libc::SYS_readlinkat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_readlink,
    libc::SYS_prctl,
    libc::SYS_seccomp,
];

/// Calls that reach into other processes, mounts, namespaces or the kernel. Neither our threads nor
/// `nft` need them.
const ALWAYS_DENIED: &[c_long] = &[
    libc::SYS_ptrace,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_pidfd_getfd,
    libc::SYS_mount,
    libc::SYS_umount2,
    libc::SYS_fsopen,
    libc::SYS_open_tree,
    libc::SYS_move_mount,
    libc::SYS_pivot_root,
    libc::SYS_chroot,
    libc::SYS_open_by_handle_at,
    libc::SYS_setns,
    libc::SYS_unshare,
    libc::SYS_init_module,
    libc::SYS_finit_module,
    libc::SYS_delete_module,
    libc::SYS_kexec_load,
    libc::SYS_reboot,
    libc::SYS_add_key,
    libc::SYS_request_key,
    libc::SYS_keyctl,
    libc::SYS_io_uring_setup,
    libc::SYS_userfaultfd,
    libc::SYS_perf_event_open,
];
const EXEC: &[c_long] = &[libc::SYS_execve, libc::SYS_execveat];

/// On x86-64 each call has a second number with this bit, for the x32 ABI.
const X32: u32 = 1 << 30;

#[derive(Clone, Copy)]
pub(super) enum Filter {
    /// Allows only packet I/O: no new file, socket, thread, program or executable memory.
    Packets,
    /// Denies `ALWAYS_DENIED` and `EXEC`.
    NoExec,
    /// Denies only `ALWAYS_DENIED`.
    WithExec,
}

impl Filter {
    pub fn install(self) -> io::Result<()> {
        // Debug builds die on an unlisted call, so every test checks that the list is complete.
        if cfg!(debug_assertions) && matches!(self, Self::Packets) {
            apply(allow_packets(OPTIONAL_CALLS, Action::KillProcess))?;
        }
        apply(self.compile())
    }

    fn compile(self) -> Result<BpfProgram, BackendError> {
        match self {
            Self::Packets => allow_packets(&[], Action::Errno(libc::ENOSYS as u32)),
            Self::NoExec => deny(&[ALWAYS_DENIED, EXEC].concat()),
            Self::WithExec => deny(ALWAYS_DENIED),
        }
    }
}

fn apply(program: Result<BpfProgram, BackendError>) -> io::Result<()> {
    seccompiler::apply_filter(&program.map_err(io::Error::other)?).map_err(|error| match error {
        seccompiler::Error::Prctl(os) | seccompiler::Error::Seccomp(os) => os,
        other => io::Error::other(other),
    })
}

fn allow_packets(further: &[c_long], otherwise: Action) -> Result<BpfProgram, BackendError> {
    let not_executable = Test::MaskedEq(libc::PROT_EXEC as u64);
    let mut rules = always(&[PACKET_CALLS, further].concat());
    for (call, argument, test, value) in [
        (libc::SYS_mmap, 2, not_executable.clone(), 0),
        (libc::SYS_mprotect, 2, not_executable, 0),
        // `abort` signals its own process.
        (libc::SYS_tgkill, 0, Test::Eq, process::id()),
        // A lane may drop the last reference to a TUN device, which resets its offloads.
        (libc::SYS_ioctl, 1, Test::Eq, libc::TUNSETOFFLOAD as u32),
        // Debug builds check a descriptor before they close it.
        (libc::SYS_fcntl, 1, Test::Eq, libc::F_GETFD as u32),
    ] {
        let condition =
            SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value.into());
        rules.insert(call, vec![SeccompRule::new(vec![condition?])?]);
    }
    SeccompFilter::new(
        rules,
        otherwise,
        Action::Allow,
        env::consts::ARCH.try_into()?,
    )?
    .try_into()
}

fn deny(calls: &[c_long]) -> Result<BpfProgram, BackendError> {
    let (refuse, arch) = (Action::Errno(libc::EPERM as u32), env::consts::ARCH);
    let step = |code: u32, jf, k| sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    // seccompiler's rules would not match x32 call numbers, so refuse all of those first.
    let mut program = vec![
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K, 1, X32),
        step(libc::BPF_RET | libc::BPF_K, 0, refuse.clone().into()),
    ];
    let filter = SeccompFilter::new(always(calls), Action::Allow, refuse, arch.try_into()?)?;
    program.extend(BpfProgram::try_from(filter)?);
    Ok(program)
}

fn always(calls: &[c_long]) -> BTreeMap<c_long, Vec<SeccompRule>> {
    calls.iter().map(|&call| (call, Vec::new())).collect()
}

/// These tests need a real kernel: qemu-user has no seccomp.
#[cfg(test)]
#[allow(unsafe_code)]
mod kernel_tests {
    use std::fs::File;
    use std::net::UdpSocket;
    use std::process::Command;
    use std::{ptr, thread};

    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
    use rustix::thread::{UnshareFlags, unshare_unsafe};

    use super::*;

    /// The names of the operations that succeed on a thread with this filter.
    fn possible_under(filter: Option<Filter>) -> Vec<&'static str> {
        let map = |protection| {
            // SAFETY: the mapping is new, and nothing refers to it.
            unsafe {
                mmap_anonymous(ptr::null_mut(), 4096, protection, MapFlags::PRIVATE)
                    .and_then(|page| munmap(page, 4096))
                    .is_ok()
            }
        };
        let try_all = move || {
            if let Some(filter) = filter {
                apply(filter.compile()).unwrap();
            }
            let thread = thread::Builder::new().spawn(|| {});
            // SAFETY: without flags, `unshare` changes nothing.
            let unshared = unsafe { unshare_unsafe(UnshareFlags::empty()) };
            let outcomes = [
                ("memory", map(ProtFlags::READ | ProtFlags::WRITE)),
                ("code", map(ProtFlags::READ | ProtFlags::EXEC)),
                ("file", File::open("/dev/null").is_ok()),
                ("socket", UdpSocket::bind("127.0.0.1:0").is_ok()),
                ("thread", thread.is_ok()),
                ("program", Command::new("true").status().is_ok()),
                ("namespace", unshared.is_ok()),
            ];
            let possible = outcomes.into_iter().filter(|&(_, is_ok)| is_ok);
            possible.map(|(name, _)| name).collect()
        };
        thread::spawn(try_all).join().unwrap()
    }

    #[test]
    fn each_filter_refuses_what_its_threads_do_not_need() {
        let all = possible_under(None);
        assert_eq!(all.len(), 7, "{all:?}");
        assert_eq!(possible_under(Some(Filter::WithExec)), all[..6]);
        assert_eq!(possible_under(Some(Filter::NoExec)), all[..5]);
        assert_eq!(possible_under(Some(Filter::Packets)), ["memory"]);
    }
}
