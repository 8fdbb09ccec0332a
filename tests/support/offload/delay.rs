//! How soon a change on the gateway stops a connection.

use std::io::Read;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use super::Connection;
use crate::checks::during;
use crate::traffic::pattern;
use crate::wait_until;

/// The manual's bounds for a change to take effect.
pub const NFTABLES_DELAY: Duration = Duration::from_millis(30);
pub const LEGACY_DELAY: Duration = Duration::from_millis(250);

/// `change` stops a running download over a connection from `open` within `limit`, and `undo` lets
/// the next connection through. This judges the median of five trials, since a busy machine may
/// deschedule the gateway in any one.
#[track_caller]
pub fn assert_stops_within(
    limit: Duration,
    open: impl Fn() -> Connection,
    change: impl Fn() + Sync,
    undo: impl Fn(),
) {
    let mut delays = Vec::new();
    while delays.iter().filter(|&&it| it <= limit).count() < 3 {
        delays.push(delay_of(&open(), limit, &change));
        undo();
        let late = delays.iter().filter(|&&it| it > limit).count();
        assert!(late < 3, "{delays:?} against {limit:?}");
    }
    println!("{delays:?}");
}

/// For how long after `change` has returned the client's requests still get through. A request
/// holds the time at which it was sent, so a slow receiver does not lengthen the result.
fn delay_of(connection: &Connection, limit: Duration, change: &(impl Fn() + Sync)) -> Duration {
    let (start, last) = (Instant::now(), AtomicU64::new(0));
    let (client, server) = (&connection.client, &connection.server);
    for socket in [client, server] {
        socket.set_nonblocking(true).unwrap();
    }
    // Once the change holds, any of these calls may fail with an ICMP error.
    let download = || {
        let (mut client, mut server, mut request) = (client, server, [0; 8]);
        _ = client.send(&(start.elapsed().as_nanos() as u64).to_be_bytes());
        while server.read_exact(&mut request).is_ok() {
            last.store(u64::from_be_bytes(request), Relaxed);
            _ = server.send(pattern(0, 1200));
        }
        while client.read(&mut [0; 4096]).is_ok_and(|length| length > 0) {}
    };
    let changed = during(download, || {
        wait_until("the download to run", || last.load(Relaxed) > 0);
        change();
        let changed = start.elapsed();
        thread::sleep(limit + Duration::from_millis(200));
        changed
    });
    Duration::from_nanos(last.into_inner()).saturating_sub(changed)
}
