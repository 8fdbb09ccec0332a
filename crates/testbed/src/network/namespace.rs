//! Network namespaces without names.

#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::{io, panic, thread};

use anyhow::{Context, Result};
use rustix::thread::{
    CpuSet, LinkNameSpaceType, UnshareFlags, move_into_link_name_space, sched_setaffinity,
    unshare_unsafe,
};

use crate::{Finished, Process};

/// A new namespace inherits these from the machine, whose settings must not affect a test.
/// Duplicate address detection would delay each IPv6 address by a second.
const SETTINGS: [(&str, &str); 7] = [
    ("ipv4/ip_forward", "0"),
    ("ipv4/conf/all/rp_filter", "0"),
    ("ipv4/conf/default/rp_filter", "0"),
    ("ipv6/conf/all/disable_ipv6", "0"),
    ("ipv6/conf/all/accept_dad", "0"),
    ("ipv6/conf/default/accept_dad", "0"),
    ("ipv6/conf/default/router_solicitations", "0"),
];

/// A network namespace, which lasts as long as a handle, socket or process holds it.
#[derive(Clone)]
pub struct Namespace {
    file: Arc<File>,
    cpus: Option<CpuSet>,
}

impl Namespace {
    pub fn new() -> Result<Self> {
        let file = on_new_thread(|| {
            // SAFETY: only the network namespace is unshared; the descriptor table stays common.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.context(
                "cannot make a network namespace; that takes root, \
                 and in a container CAP_SYS_ADMIN and CAP_NET_ADMIN",
            )?;
            Ok(File::open("/proc/thread-self/ns/net")?)
        })?;
        let namespace = Self {
            file: Arc::new(file),
            cpus: None,
        };
        for (name, value) in SETTINGS {
            namespace.sysctl(name, value)?;
        }
        namespace.link("lo")?.set_up()?;
        Ok(namespace)
    }

    /// A handle to the same namespace whose threads and processes run on `cpu` alone.
    pub fn confined_to(&self, cpu: usize) -> Self {
        self.confined_to_any(&[cpu])
    }

    /// A handle to the same namespace whose threads and processes run on these CPUs.
    pub fn confined_to_any(&self, allowed: &[usize]) -> Self {
        let mut cpus = CpuSet::new();
        allowed.iter().for_each(|&cpu| cpus.set(cpu));
        Self {
            file: self.file.clone(),
            cpus: Some(cpus),
        }
    }

    /// Runs `work` on a thread inside the namespace. Sockets opened there stay in it.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_new_thread(|| {
            self.join().context("cannot enter a network namespace")?;
            work()
        })
    }

    /// A path by which other programs can open the namespace, while this handle lives.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd())
    }

    /// Sets `/proc/sys/net/NAME`.
    pub fn sysctl(&self, name: &str, value: &str) -> Result<()> {
        let path = format!("/proc/sys/net/{name}");
        self.enter(|| fs::write(&path, value).with_context(|| format!("cannot set {path}")))
    }

    /// Makes the namespace a router for both families.
    pub fn forward(&self) -> Result<()> {
        self.sysctl("ipv4/ip_forward", "1")?;
        self.sysctl("ipv6/conf/all/forwarding", "1")
    }

    /// Starts a program inside the namespace.
    pub fn spawn(&self, mut command: Command) -> Result<Process> {
        let namespace = self.clone();
        // SAFETY: between fork and exec, `join` only makes system calls: no allocation and no lock.
        unsafe { command.pre_exec(move || namespace.join()) };
        Process::spawn(command)
    }

    /// Runs a program inside the namespace, and waits for it to exit.
    pub fn run(
        &self,
        program: impl AsRef<OsStr>,
        arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<Finished> {
        let mut command = Command::new(program);
        command.args(arguments);
        self.spawn(command)?.finish()
    }

    /// Runs iproute2's `ip` with these words, and fails if it does.
    pub fn ip(&self, words: &str) -> Result<String> {
        let finished = self.run("ip", words.split_whitespace())?;
        (finished.success()).with_context(|| format!("`ip {words}` failed"))
    }

    fn join(&self) -> io::Result<()> {
        move_into_link_name_space(self.as_fd(), Some(LinkNameSpaceType::Network))?;
        if let Some(cpus) = &self.cpus {
            sched_setaffinity(None, cpus)?;
        }
        Ok(())
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// A namespace is a property of a thread, so the caller's own is never changed.
fn on_new_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|cause| panic::resume_unwind(cause))
}
