//! The subset of HTTP that a scrape needs: one request on each connection.

#[cfg(test)]
mod fuzz;

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use super::page::Pages;
use crate::api::acceptor::Connection;

/// From connecting to the last byte; this is Prometheus's default timeout. A page is shared for a
/// second, so the timeout also bounds the number of pages that slow readers keep in memory.
const TIMEOUT: Duration = Duration::from_secs(10);
/// A client that has sent nothing for this long is taken to be idle.
const IDLE_TIME: Duration = Duration::from_millis(250);
pub const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
/// How much input after the request is read and discarded.
const MAX_EXCESS_BYTES: u64 = 64 << 10;

const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
const PLAIN: &str = "text/plain; charset=utf-8";

/// The two texts of the health page.
pub const READY: &str = "ready\n";
pub const STARTING: &str = "starting\n";

const OK: &str = "200 OK";
const UNAVAILABLE: &str = "503 Service Unavailable";

pub struct Site {
    pub metrics: Pages,
    pub health: Pages,
}

struct Request {
    wants_body: bool,
    target: Result<Target, Refusal>,
}

#[derive(Clone, Copy, PartialEq)]
enum Target {
    Metrics,
    Liveness,
    Readiness,
}

/// The HTTP status, and a body that gives the cure.
type Refusal = (&'static str, &'static str);

const MALFORMED: Refusal = ("400 Bad Request", "use HTTP/1.1, without TLS\n");
const NOT_FOUND: Refusal = ("404 Not Found", "try /metrics, /healthz or /readyz\n");
const WRONG_METHOD: Refusal = ("405 Method Not Allowed", "use GET or HEAD\n");
const TOO_LARGE: Refusal = (
    "431 Request Header Fields Too Large",
    "send fewer or shorter headers\n",
);

pub fn answer(connection: &Connection<TcpStream>, site: &Site) -> io::Result<()> {
    let (stream, deadline) = (&connection.stream, connection.accepted_at + TIMEOUT);
    // Head and body are two writes, and the second must not wait for an ACK.
    let _ = stream.set_nodelay(true);
    // A restart must not wait for a client that only holds its connection open.
    stream.set_read_timeout(Some(IDLE_TIME))?;
    if stream.peek(&mut [0]).is_err() {
        drop(connection.take_pass());
    }
    let mut client = TimedStream { stream, deadline };
    let request = read_request(&mut client)?;
    connection.set_busy(true);
    let mut respond = |status: &str, kind: &str, body: &str| {
        let length = body.len();
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\n\
             Allow: GET, HEAD\r\nConnection: close\r\n\r\n"
        );
        client.write_all(head.as_bytes())?;
        client.write_all(if request.wants_body { body } else { "" }.as_bytes())
    };
    match request.target {
        Err((status, cure)) => respond(status, PLAIN, cure)?,
        Ok(target) => {
            let pages = if target == Target::Metrics {
                &site.metrics
            } else {
                &site.health
            };
            match (&*pages.get(deadline).ok_or(ErrorKind::TimedOut)?, target) {
                (Ok(text), Target::Metrics) => respond(OK, METRICS, text)?,
                (Ok(text), Target::Readiness) if text != READY => {
                    respond(UNAVAILABLE, PLAIN, text)?
                }
                (Ok(text), _) => respond(OK, PLAIN, text)?,
                (Err(failure), _) => respond(UNAVAILABLE, PLAIN, &format!("{}\n", failure.cause))?,
            }
        }
    }
    connection.set_busy(false);
    // Closing with unread input would reset the connection, and the client could lose its answer.
    stream.shutdown(Shutdown::Write)?;
    io::copy(&mut client.take(MAX_EXCESS_BYTES), &mut io::sink()).map(drop)
}

/// A stream whose reads and writes all end by one deadline.
struct TimedStream<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl TimedStream<'_> {
    fn time_left(&self) -> io::Result<Duration> {
        let left = self.deadline.checked_duration_since(Instant::now());
        left.ok_or(ErrorKind::TimedOut.into())
    }
}

impl Read for TimedStream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(self.time_left()?))?;
        self.stream.read(buffer)
    }
}

impl Write for TimedStream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(Some(self.time_left()?))?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn read_request(client: &mut impl Read) -> io::Result<Request> {
    let (mut buffer, mut length) = ([0; MAX_REQUEST_BYTES], 0);
    loop {
        match client.read(&mut buffer[length..]) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(more) => length += more,
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) => return Err(error),
        }
        if let Some(request) = parse(&buffer[..length]) {
            return Ok(request);
        }
    }
}

/// Returns `None` while the request is incomplete.
fn parse(bytes: &[u8]) -> Option<Request> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let target = match request.parse(bytes) {
        Ok(httparse::Status::Partial) if bytes.len() < MAX_REQUEST_BYTES => return None,
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => Err(TOO_LARGE),
        Err(_) => Err(MALFORMED),
        Ok(_) => match (request.method?, request.path?.split('?').next()?) {
            ("GET" | "HEAD", "/metrics") => Ok(Target::Metrics),
            ("GET" | "HEAD", "/healthz") => Ok(Target::Liveness),
            ("GET" | "HEAD", "/readyz") => Ok(Target::Readiness),
            ("GET" | "HEAD", _) => Err(NOT_FOUND),
            _ => Err(WRONG_METHOD),
        },
    };
    Some(Request {
        wants_body: request.method != Some("HEAD"),
        target,
    })
}
