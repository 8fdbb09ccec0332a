//! Traffic that goes on while a gateway restarts or reloads.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, panic, thread};

use tempfile::TempDir;

use crate::network::Host;
use crate::traffic::{Stream, Tally};
use crate::{Gateway, binary};

/// The window lets the sender wait for a machine that is busy, where wireguard-go's socket would
/// overflow. It does not hide a loss, since each datagram must arrive.
const STREAM: Stream = Stream {
    flows: 4,
    window: 64,
    lengths: 8..=200,
};

/// What became of the datagrams in one direction.
#[derive(Debug)]
pub struct Flow {
    pub tally: Tally,
    pub per_second: u64,
    /// The longest time for which the sender had to wait, because its window was full.
    pub longest_stall: Duration,
}

/// Sends `per_second` datagrams each way while `event` runs. Panics if any is lost or comes twice.
pub fn without_loss(
    (one, other): &(Host, Host),
    per_second: u32,
    event: impl FnOnce(),
) -> [Flow; 2] {
    let is_over = AtomicBool::new(false);
    let send = |from, to| {
        let (start, mut last, mut longest_stall) = (Instant::now(), Instant::now(), Duration::ZERO);
        let tally = STREAM.run(from, to, |sent| {
            longest_stall = longest_stall.max(last.elapsed());
            let due = start + Duration::from_secs(sent) / per_second;
            thread::sleep(due.saturating_duration_since(Instant::now()));
            last = Instant::now();
            !is_over.load(Relaxed)
        });
        let tally = tally.unwrap();
        Flow {
            tally,
            per_second: (tally.delivered as f64 / (last - start).as_secs_f64()) as u64,
            longest_stall,
        }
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
