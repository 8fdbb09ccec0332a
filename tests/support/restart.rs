//! Traffic that goes on while a gateway restarts or reloads.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, panic, thread};

use tempfile::TempDir;

use crate::network::Host;
use crate::traffic::{Stream, Tally};
use crate::{Gateway, binary, slowdown};

const STREAM: Stream = Stream {
    flows: 4,
    window: 64,
    lengths: 8..=200,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Sender {
    /// It waits for a machine that is busy, where wireguard-go's socket would overflow. That hides no
    /// loss, since each datagram must arrive, but it hides a pause.
    Windowed,
    /// It keeps its rate whatever arrives, so the machine must be otherwise idle.
    OpenLoop,
}

/// What became of the datagrams in one direction.
#[derive(Debug)]
pub struct Flow {
    pub tally: Tally,
    pub per_second: u64,
}

/// Sends up to `per_second` datagrams each way while `event` runs. Panics if any is lost or comes twice.
///
/// A NIC drops packets as its driver resets a queue for XDP, so an event that binds ports needs veths.
pub fn without_loss(hosts: &(Host, Host), per_second: u32, event: impl FnOnce()) -> [Flow; 2] {
    without_loss_from(Sender::Windowed, hosts, per_second, event)
}

pub fn without_loss_from(
    sender: Sender,
    (one, other): &(Host, Host),
    per_second: u32,
    event: impl FnOnce(),
) -> [Flow; 2] {
    let is_over = AtomicBool::new(false);
    let send = |from, to| {
        let (mut start, mut elapsed) = (None, Duration::ZERO);
        let pace = |sent| {
            let start = *start.get_or_insert_with(Instant::now);
            let due = Duration::from_secs(sent) * slowdown() / per_second;
            thread::sleep(due.saturating_sub(start.elapsed()));
            elapsed = start.elapsed();
            // A short event may be over before this thread has first run.
            sent == 0 || !is_over.load(Relaxed)
        };
        let tally = match sender {
            Sender::Windowed => STREAM.run(from, to, pace),
            Sender::OpenLoop => STREAM.run_open_loop(from, to, pace),
        };
        let tally = tally.unwrap();
        let per_second = (tally.delivered as f64 / elapsed.as_secs_f64()).round() as u64;
        Flow { tally, per_second }
    };
    let flows = thread::scope(|scope| {
        let ways = [(one, other), (other, one)];
        let senders = ways.map(|(from, to)| scope.spawn(move || send(from, to)));
        let outcome = panic::catch_unwind(panic::AssertUnwindSafe(event));
        is_over.store(true, Relaxed);
        outcome.unwrap_or_else(|cause| panic::resume_unwind(cause));
        senders.map(|it| it.join().unwrap())
    });
    println!("{flows:?}");
    let is_whole = |flow: &Flow| flow.tally.lost == 0 && flow.tally.delivered > 0;
    assert!(flows.iter().all(is_whole), "{flows:?}");
    flows
}

/// Runs `tightwire restart`, which must succeed.
pub fn restart(gateway: &Gateway) {
    let restarted = gateway.command(&["restart", gateway.name().as_str()]);
    restarted.unwrap().success().unwrap();
}

/// The process's children, among which is its stand-in.
pub fn children(process: u32) -> Vec<i32> {
    let threads = fs::read_dir(format!("/proc/{process}/task"))
        .into_iter()
        .flatten();
    let lists = threads.filter_map(|it| fs::read_to_string(it.ok()?.path().join("children")).ok());
    let list = lists.collect::<String>();
    list.split_whitespace()
        .map(|it| it.parse().unwrap())
        .collect()
}

/// A symbolic link through which a gateway is started, so that a test can install another program.
pub struct Installation(TempDir);

impl Installation {
    pub fn of(program: &Path) -> Self {
        let installation = Self(TempDir::new().unwrap());
        installation.install(program);
        installation
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join(binary().file_name().unwrap())
    }

    pub fn install(&self, program: &Path) {
        let new = self.0.path().join("new");
        symlink(program, &new).unwrap();
        fs::rename(new, self.path()).unwrap();
    }
}
