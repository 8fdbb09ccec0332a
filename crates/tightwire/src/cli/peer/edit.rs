//! Changes a tunnel's file and the running tunnel together, or neither.

use std::fs;
use std::path::PathBuf;

use tightwire_config::LockedFile;
use tightwire_protocol::PublicKey;

use super::{Tunnel, unstarted};
use crate::Failure;
use crate::api::control_socket::{self, Request};
use crate::api::status::{Peer, PeerFilter, Status};
use crate::cli::terminal;
use crate::daemon::service;
use crate::text::escape;

pub struct Edit<'a> {
    name: &'a str,
    pub file: LockedFile,
    /// `None` unless the tunnel runs from this file.
    pub running: Option<Status>,
}

impl<'a> Edit<'a> {
    /// Waits until no other command edits the file.
    pub fn begin(tunnel: &'a Tunnel) -> Result<Self, Failure> {
        let name = &*tunnel.name;
        let path = tunnel.path()?;
        let file = LockedFile::open(&path)?;
        let shown = escape(&path.to_string_lossy());
        if file.tunnel().name != name {
            let other = &file.tunnel().name;
            let cause = format_args!("{shown} defines the tunnel {other}, and not {name}");
            return Err(Failure::new(
                cause,
                "give the name and the file of one tunnel",
            ));
        }
        // The peers are read under the lock, so that they include those of the previous command.
        let running = control_socket::ask::<Status>(name, Request::Peek)?;
        let is_this_file = |it: &String| fs::canonicalize(it).ok() == fs::canonicalize(&path).ok();
        let running = running.filter(|status| status.file.as_ref().is_some_and(is_this_file));
        Ok(Self {
            name,
            file,
            running,
        })
    }

    /// The running tunnel's key takes precedence, since a hook or `wg set` may have set it.
    pub fn public_key(&self) -> Option<String> {
        let written = || Some(self.file.tunnel().private_key.as_ref()?.public_key());
        let running = self.running.as_ref().and_then(|it| it.public_key.clone());
        running.or_else(|| Some(written()?.to_base64()))
    }

    /// The file's peers, and then the running ones. `wg set` or an editor may make them differ.
    pub fn take_peers(&mut self) -> Vec<Peer> {
        let written = self.file.tunnel().peers.iter().map(unstarted);
        let running = self.running.iter_mut().flat_map(|it| it.peers.drain(..));
        written.chain(running).collect()
    }

    /// Applies the file's change of this peer to the running tunnel, or else undoes it.
    pub fn apply(&mut self, key: &PublicKey) -> Result<(), Failure> {
        if self.running.is_none() {
            let path = escape(&self.file.tunnel().file.to_string_lossy());
            terminal::remark(format_args!(
                "no tunnel runs from {path}, so only the file has changed"
            ));
            return Ok(());
        }
        self.reload(key).inspect_err(|_| self.undo(key))
    }

    /// The tunnel is told too, since a request whose answer was lost may have taken effect.
    pub fn undo(&mut self, key: &PublicKey) {
        match self.file.restore() {
            Ok(()) if self.running.is_some() => _ = self.reload(key),
            Ok(()) => {}
            Err(error) => terminal::warn(format_args!("the change cannot be undone: {error}")),
        }
    }

    fn reload(&self, key: &PublicKey) -> Result<(), Failure> {
        let applied = control_socket::ask(self.name, Request::ReloadPeer(key.to_base64()))?;
        applied.ok_or_else(|| control_socket::not_running(self.name))
    }
}

impl Tunnel {
    pub(super) fn path(&self) -> Result<PathBuf, Failure> {
        if let Some(path) = &self.file {
            return Ok(path.clone());
        }
        let name = &self.name;
        let Some(status) =
            control_socket::ask::<Status>(name, Request::PeekAt(PeerFilter::Failing))?
        else {
            return service::file_of(name).map_err(|Failure { cause, cure }| {
                let cure = cure.map_or(String::new(), |it| it + "; or ");
                Failure::new(
                    format_args!("{name} does not run, and {cause}"),
                    format_args!("{cure}name the tunnel's file with --file"),
                )
            });
        };
        status.file.map(PathBuf::from).ok_or_else(|| {
            Failure::new(
                format_args!("wg-quick has set {name} up, so the gateway knows no file"),
                format_args!(
                    "name the file with --file, and then run `wg syncconf {name} <(wg-quick strip {name})`"
                ),
            )
        })
    }
}
