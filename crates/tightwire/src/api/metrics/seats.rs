//! The limits on clients: how many, and for how long.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

/// Each has a thread.
pub const MAX_CLIENTS: usize = 32;
/// From connecting to the last byte: Prometheus's default timeout. A page is shared for a second,
/// so this also bounds the number of pages that slow readers keep in memory.
const DEADLINE: Duration = Duration::from_secs(10);
/// A client keeps its seat at least this long.
const GRACE: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(5);

/// A connection whose reads and writes all end by one deadline. Dropping it frees its seat.
pub struct Client {
    stream: TcpStream,
    arrived: Instant,
    is_being_served: AtomicBool,
}

impl Client {
    pub fn deadline(&self) -> Instant {
        self.arrived + DEADLINE
    }

    /// From now on, silent clients lose their seats before this one.
    pub fn start_answer(&self) {
        self.is_being_served.store(true, Ordering::Relaxed);
    }

    pub fn finish_answer(&self) -> io::Result<()> {
        self.is_being_served.store(false, Ordering::Relaxed);
        self.stream.shutdown(Shutdown::Write)
    }

    fn time_left(&self) -> io::Result<Duration> {
        let left = DEADLINE.checked_sub(self.arrived.elapsed());
        left.ok_or(ErrorKind::TimedOut.into())
    }
}

impl Read for &Client {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(self.time_left()?))?;
        (&self.stream).read(buffer)
    }
}

impl Write for &Client {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(Some(self.time_left()?))?;
        (&self.stream).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// In the order of arrival.
#[derive(Default)]
pub struct Seats(Vec<Weak<Client>>);

impl Seats {
    /// Makes room if need be, so that stalled clients cannot keep Prometheus out.
    pub fn admit(&mut self, stream: TcpStream) -> Arc<Client> {
        while self.count_taken() >= MAX_CLIENTS {
            self.evict();
            thread::sleep(PAUSE);
        }
        // Head and body are two writes, and the second must not wait for an acknowledgement.
        let _ = stream.set_nodelay(true);
        let client = Arc::new(Client {
            stream,
            arrived: Instant::now(),
            is_being_served: AtomicBool::new(false),
        });
        self.0.push(Arc::downgrade(&client));
        client
    }

    fn count_taken(&mut self) -> usize {
        self.0.retain(|client| client.strong_count() > 0);
        self.0.len()
    }

    /// The oldest silent client, or without one the oldest of all.
    fn evict(&self) {
        let clients = self.0.iter().filter_map(Weak::upgrade);
        let first = clients.min_by_key(|client| client.is_being_served.load(Ordering::Relaxed));
        if let Some(client) = first.filter(|client| client.arrived.elapsed() >= GRACE) {
            let _ = client.stream.shutdown(Shutdown::Both);
        }
    }
}
