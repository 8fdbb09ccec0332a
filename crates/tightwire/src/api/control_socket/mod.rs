//! The control socket, through which commands reach a running tunnel.
//!
//! Each tunnel listens on `/run/tightwire/NAME.sock`, which only its owner can open. A client sends
//! one line with a [`Request`], and reads one `Result` in JSON. The format is internal, but a new
//! command must still work with a running 0.1.0 gateway.

mod claim;
mod client;
#[cfg(test)]
mod fuzz;
mod server;

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

pub use claim::Claim;
pub use client::{
    ask, ask_each, ensure_here, is_in_other_namespace, is_unknown_request, names, none_running,
    not_running, processes, send, subscribe,
};
use serde::{Deserialize, Serialize};
pub use server::{Client, serve};

use crate::Failure;
use crate::api::capture::Filter;
use crate::api::explanation::Question;
use crate::api::probe::Probe;
use crate::api::status::PeerFilter;

pub const DIRECTORY: &str = "/run/tightwire";
/// The cause with which a gateway of any release refuses a later release's request.
const UNKNOWN_REQUEST: &str = "the gateway does not know this request";
/// A client that is told this asks again, and waits for the next program in the socket's backlog.
const RESTARTING: &str = "the gateway is restarting";
/// How the cause ends if a gateway refuses a client for its network namespace.
const IN_OTHER_NAMESPACE: &str = "runs in another network namespace";
const SUFFIX: &str = ".sock";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Request {
    Show,
    /// Like `Show`, but also answers during the up hooks, and skips the costly search for missing
    /// routes.
    Peek,
    /// Like `Peek`, with only some of the peers.
    PeekAt(PeerFilter),
    /// Like `PeekAt` the failing peers, but fails until the tunnel is ready.
    Health,
    Probe(Probe),
    /// Applies only what the file says of the peer with this public key.
    ReloadPeer(String),
    /// Fails unless the client is in the network namespace of the gateway or of the device.
    IsHere,
    Down,
    Reload,
    /// Reloads all tunnels of the process, starts those of new files and stops those of removed ones.
    ReloadAll,
    Restart,
    /// The answer is a [`Process`].
    Process,
    Explain(Question),
    Capture(Filter),
    Flows,
}

/// The process that runs a tunnel.
#[derive(Serialize, Deserialize)]
pub struct Process {
    pub tunnels: Vec<String>,
    /// It runs all files in /etc/tightwire.
    pub is_shared_service: bool,
}

impl Request {
    /// A request without arguments is a bare word, as in 0.1.0. Any other is a JSON object.
    fn line(&self) -> String {
        let json = serde_json::to_string(self).unwrap_or_default();
        format!("{}\n", json.trim_matches('"'))
    }

    fn parse(line: &str) -> Option<Self> {
        let line = line.strip_suffix('\n')?;
        let word = || serde_json::from_value(line.into());
        serde_json::from_str(line).or_else(|_| word()).ok()
    }
}

pub fn restarting() -> Failure {
    Failure::new(RESTARTING, "try again in a moment")
}

pub fn in_other_namespace(name: &str) -> Failure {
    Failure::new(
        format_args!("{name} {IN_OTHER_NAMESPACE}"),
        "if you mean that tunnel, run the command there, with `ip netns exec` or `nsenter --net`",
    )
}

fn path(directory: &str, name: &str) -> PathBuf {
    Path::new(directory).join(format!("{name}{SUFFIX}"))
}

fn directory_failure(action: impl Display, directory: &str, os: &io::Error) -> Failure {
    let error = tightwire_sys::Error::system(action, os);
    Failure::in_directory(error, Path::new(directory), os)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn simple_requests_are_bare_words() {
        for (request, line) in [(Request::Show, "show\n"), (Request::Down, "down\n")] {
            assert_eq!(request.line(), line);
            assert_eq!(Request::parse(line), Some(request));
        }
        assert_eq!(Request::parse("down"), None);
    }
}
