//! The client side of the control socket, which the commands use.

use std::fs;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::path::Path;
use std::time::Duration;

use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

use super::{
    DIRECTORY, IN_OTHER_NAMESPACE, Process, RESTARTING, Request, SUFFIX, UNKNOWN_REQUEST,
    directory_failure, path,
};
use crate::Failure;
use crate::text::{escape, list};

/// Long enough for a tunnel to remove a million routes.
const TIMEOUT: Duration = Duration::from_secs(60);
const HOW_TO_START: &str = "start one with `tightwire up FILE`";

/// Sends a request, and returns the answer, or `None` if no such tunnel runs.
pub fn ask<T: DeserializeOwned>(name: &str, request: Request) -> Result<Option<T>, Failure> {
    Ok(send(name, &request)?.map(|(answer, _)| answer))
}

/// Asks one tunnel, or all. Returns at least one answer, and the first failure of the others.
pub fn ask_each<T: DeserializeOwned>(
    name: Option<&str>,
    request: impl Fn() -> Request,
) -> Result<(Vec<T>, Result<(), Failure>), Failure> {
    let (mut answers, mut outcome) = (Vec::new(), Ok(()));
    for tunnel in name.map_or_else(names, |name| Ok(vec![name.into()]))? {
        match ask(&tunnel, request()) {
            Ok(answer) => answers.extend(answer),
            Err(refusal) if name.is_none() && is_in_other_namespace(&refusal) => {}
            Err(failure) => outcome = outcome.and(Err(failure)),
        }
    }
    match answers.is_empty() {
        true => outcome.and(Err(name.map_or_else(none_running, not_running))),
        false => Ok((answers, outcome)),
    }
}

/// Sends a request, and returns the stream that follows the answer.
pub fn subscribe(name: &str, request: Request) -> Result<impl Read + use<>, Failure> {
    let ((), rest) = send(name, &request)?.ok_or_else(|| not_running(name))?;
    Ok(rest)
}

/// Whether the running gateway does not implement the request.
pub fn is_unknown_request(failure: &Failure) -> bool {
    failure.cause == UNKNOWN_REQUEST
}

pub fn is_in_other_namespace(failure: &Failure) -> bool {
    failure.cause.ends_with(IN_OTHER_NAMESPACE)
}

/// Fails if the tunnel of this name is another network namespace's. The next request reports any
/// other failure.
pub fn ensure_here(name: &str) -> Result<(), Failure> {
    match ask::<()>(name, Request::IsHere) {
        Err(refusal) if is_in_other_namespace(&refusal) => Err(refusal),
        _ => Ok(()),
    }
}

/// A tunnel of each running process, with that process if it says. Release 0.1.0 does not, and nor
/// does a gateway that is starting, so each of their tunnels is listed.
pub fn processes() -> Result<Vec<(String, Option<Process>)>, Failure> {
    let mut found: Vec<(String, Option<Process>)> = Vec::new();
    for name in names()? {
        let mut known = found.iter().filter_map(|it| it.1.as_ref());
        if !known.any(|process| process.tunnels.contains(&name))
            && let Some(answer) = ask(&name, Request::Process).transpose()
        {
            found.push((name, answer.ok()));
        }
    }
    Ok(found)
}

pub fn not_running(name: &str) -> Failure {
    let mut others = names().unwrap_or_default();
    others.retain(|other| other != name);
    let cure = match &others[..] {
        [] => HOW_TO_START.into(),
        _ => format!("{HOW_TO_START}, or name one of: {}", escape(&list(others))),
    };
    Failure::new(format_args!("no tunnel named {name} is running"), cure)
}

pub fn none_running() -> Failure {
    Failure::new("no tunnel is running", HOW_TO_START)
}

/// Returns the answer and the stream that follows it, or `None` if no such tunnel runs.
pub fn send<T: DeserializeOwned>(
    name: &str,
    request: &Request,
) -> Result<Option<(T, BufReader<Socket>)>, Failure> {
    loop {
        match send_once(name, request) {
            Err(failure) if failure.cause == RESTARTING => {}
            outcome => return outcome,
        }
    }
}

fn send_once<T: DeserializeOwned>(
    name: &str,
    request: &Request,
) -> Result<Option<(T, BufReader<Socket>)>, Failure> {
    let (answer, rest) = match exchange(&path(DIRECTORY, name), request) {
        Ok(exchanged) => exchanged,
        Err(os) => {
            return match os.kind() {
                ErrorKind::NotFound
                | ErrorKind::ConnectionRefused
                | ErrorKind::ConnectionReset
                | ErrorKind::BrokenPipe => Ok(None),
                ErrorKind::WouldBlock => Err(Failure::new(
                    format_args!("{name} has not answered for {TIMEOUT:?}"),
                    "check whether its process is stopped or hung",
                )),
                _ => Err(directory_failure(format!("reach {name}"), DIRECTORY, &os)),
            };
        }
    };
    if answer.is_empty() {
        // The tunnel stopped before it answered.
        return Ok(None);
    }
    match serde_json::from_slice::<Result<T, Failure>>(&answer) {
        Ok(result) => result.map(|answer| Some((answer, rest))),
        Err(error) => Err(Failure::new(
            format_args!("cannot read the answer of {name}: {error}"),
            "use the same version of tightwire as the running gateway",
        )),
    }
}

fn exchange(path: &Path, request: &Request) -> io::Result<(Vec<u8>, BufReader<Socket>)> {
    let mut socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    // The write timeout also bounds `connect`.
    socket.set_write_timeout(Some(TIMEOUT))?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.connect(&SockAddr::unix(path)?)?;
    socket.write_all(request.line().as_bytes())?;
    let (mut answer, mut reader) = (Vec::new(), BufReader::new(socket));
    reader.read_until(b'\n', &mut answer)?;
    Ok((answer, reader))
}

/// The sorted names of all tunnels that have a socket, including stale sockets.
pub fn names() -> Result<Vec<String>, Failure> {
    let entries = match fs::read_dir(DIRECTORY) {
        Ok(entries) => entries,
        Err(os) if os.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        Err(os) => {
            return Err(directory_failure(
                format!("list {DIRECTORY}"),
                DIRECTORY,
                &os,
            ));
        }
    };
    let name = |entry: fs::DirEntry| Some(entry.file_name().to_str()?.strip_suffix(SUFFIX)?.into());
    let mut names: Vec<String> = entries.flatten().filter_map(name).collect();
    names.sort();
    Ok(names)
}
