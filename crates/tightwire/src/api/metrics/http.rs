//! As much HTTP as a scrape needs: one request on each connection.

#[cfg(test)]
mod fuzz;

use std::io::{self, ErrorKind, Read, Write};

use super::page::Pages;
use super::seats::Client;

pub const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
/// What is read and ignored after the request.
const MAX_EXCESS_BYTES: u64 = 64 << 10;

const METRICS: &str = "text/plain; version=0.0.4; charset=utf-8";
const PLAIN: &str = "text/plain; charset=utf-8";

struct Request {
    wants_body: bool,
    refusal: Option<Refusal>,
}

/// The status, and the cure.
type Refusal = (&'static str, &'static str);

const MALFORMED: Refusal = ("400 Bad Request", "use HTTP/1.1, without TLS\n");
const ELSEWHERE: Refusal = ("404 Not Found", "the metrics are at /metrics\n");
const WRONG_METHOD: Refusal = ("405 Method Not Allowed", "use GET or HEAD\n");
const TOO_LARGE: Refusal = (
    "431 Request Header Fields Too Large",
    "send fewer or shorter headers\n",
);

pub fn answer(mut client: &Client, pages: &Pages) -> io::Result<()> {
    let (request, deadline) = (read_request(client)?, client.deadline());
    client.start_answer();
    let mut respond = |status: &str, kind: &str, body: &str| {
        let length = body.len();
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\n\
             Allow: GET, HEAD\r\nConnection: close\r\n\r\n"
        );
        client.write_all(head.as_bytes())?;
        client.write_all(if request.wants_body { body } else { "" }.as_bytes())
    };
    match request.refusal {
        Some((status, cure)) => respond(status, PLAIN, cure)?,
        None => match &*pages.get(deadline).ok_or(ErrorKind::TimedOut)? {
            Ok(text) => respond("200 OK", METRICS, text)?,
            Err(failure) => {
                let cause = format!("{}\n", failure.cause);
                respond("503 Service Unavailable", PLAIN, &cause)?;
            }
        },
    }
    // Closing with input unread would reset the connection, and could cost the client its answer.
    client.finish_answer()?;
    io::copy(&mut client.take(MAX_EXCESS_BYTES), &mut io::sink()).map(drop)
}

fn read_request(mut client: &Client) -> io::Result<Request> {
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

/// `None` while more is to come.
fn parse(bytes: &[u8]) -> Option<Request> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let refusal = match request.parse(bytes) {
        Ok(httparse::Status::Partial) if bytes.len() < MAX_REQUEST_BYTES => return None,
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => Some(TOO_LARGE),
        Err(_) => Some(MALFORMED),
        Ok(_) => match (request.method?, request.path?.split('?').next()?) {
            ("GET" | "HEAD", "/metrics") => None,
            ("GET" | "HEAD", _) => Some(ELSEWHERE),
            _ => Some(WRONG_METHOD),
        },
    };
    Some(Request {
        wants_body: request.method != Some("HEAD"),
        refusal,
    })
}
