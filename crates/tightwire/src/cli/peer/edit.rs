//! Changes a tunnel's file and the running tunnel together, or neither.

use std::path::PathBuf;
use std::{fs, thread};

use tightwire_config::{self as config, FileLock, LockedFile};
use tightwire_protocol::PublicKey;

use super::{Tunnel, unstarted};
use crate::Failure;
use crate::api::control_socket::{self, Request};
use crate::api::status::{Peer, PeerFilter, Status};
use crate::api::uapi;
use crate::cli::terminal;
use crate::daemon::service;
use crate::text::escape;

pub struct Edit<'a> {
    name: &'a str,
    pub file: LockedFile,
    /// `None` unless the tunnel runs from this file, or wg-quick has set it up with this file's key.
    pub running: Option<Status>,
}

impl<'a> Edit<'a> {
    /// Waits until no other command edits the file.
    pub fn begin(tunnel: &'a Tunnel) -> Result<Self, Failure> {
        let name = &*tunnel.name;
        // A file that is named says which tunnel is meant, and that one need not run.
        if tunnel.file.is_none() {
            control_socket::ensure_here(name)?;
        }
        let path = tunnel.path()?;
        let lock = FileLock::take(&path)?;
        // The peers are read under the lock, so that they include those of the previous command.
        let (file, running) = thread::scope(|scope| {
            let ask = || control_socket::ask::<Status>(name, Request::Peek);
            let running = thread::Builder::new().spawn_scoped(scope, ask);
            let file = LockedFile::load(&path, lock);
            let running = running.ok().and_then(|it| it.join().ok());
            (file, running.unwrap_or_else(ask))
        });
        let file = file?;
        let shown = escape(&path.to_string_lossy());
        if file.tunnel().name != name {
            let other = &file.tunnel().name;
            let cause = format_args!("{shown} defines the tunnel {other}, and not {name}");
            return Err(Failure::new(
                cause,
                "give the name and the file of one tunnel",
            ));
        }
        let running = match running {
            Err(refusal) if control_socket::is_in_other_namespace(&refusal) => None,
            answer => answer?,
        };
        let is_this_file = |it: &String| fs::canonicalize(it).ok() == fs::canonicalize(&path).ok();
        let key = (file.tunnel().private_key.as_ref()).map(|it| it.public_key().to_base64());
        let running = running.filter(|status| match &status.file {
            Some(path) => is_this_file(path),
            None => key.is_none() || key == status.public_key,
        });
        if running.is_some() {
            control_socket::ensure_here(name)?;
        }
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

    /// Applies the file's change of this peer to the running tunnel, or else undoes it. `entry` is
    /// what the file now has of the peer.
    pub fn apply(&mut self, key: &PublicKey, entry: Option<&config::Peer>) -> Result<(), Failure> {
        if self.tell(key, entry).inspect_err(|_| self.undo(key))? {
            entry.inspect(|it| self.warn_of_missing_routes(it));
            return Ok(());
        }
        // A tunnel that has just stopped may have saved its peers without waiting for the lock.
        self.file.check_unreplaced()?;
        let path = escape(&self.file.tunnel().file.to_string_lossy());
        terminal::remark(format_args!(
            "no tunnel runs from {path}, so only the file has changed"
        ));
        Ok(())
    }

    /// The tunnel is told too, since a request whose answer was lost may have taken effect.
    pub fn undo(&mut self, key: &PublicKey) {
        let restored = self.file.restore();
        let mut peers = self.file.tunnel().peers.iter();
        match restored {
            Ok(()) => _ = self.tell(key, peers.find(|it| it.public_key == *key)),
            Err(error) => terminal::warn(format_args!("the change cannot be undone: {error}")),
        }
    }

    /// Returns whether the tunnel runs.
    fn tell(&self, key: &PublicKey, entry: Option<&config::Peer>) -> Result<bool, Failure> {
        match &self.running {
            None => Ok(false),
            Some(Status { file: None, .. }) => uapi::set_peer(self.name, key, entry),
            Some(_) => {
                let request = Request::ReloadPeer(key.to_base64());
                Ok(control_socket::ask::<()>(self.name, request)?.is_some())
            }
        }
    }

    /// wg-quick adds routes only in `up`. The networks of the tunnel's addresses have theirs.
    fn warn_of_missing_routes(&self, peer: &config::Peer) {
        let (name, tunnel) = (self.name, self.file.tunnel());
        let is_of_wg_quick = self.running.as_ref().is_some_and(|it| it.file.is_none());
        if !is_of_wg_quick || tunnel.table == config::Table::Off {
            return;
        }
        for net in &peer.allowed_ips {
            if !tunnel.addresses.iter().any(|it| it.contains(net)) {
                terminal::warn(format_args!(
                    "{net} has no route until the next `wg-quick up`; add one with \
                     `ip route add {net} dev {name}`"
                ));
            }
        }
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
                format_args!("another program has set {name} up, so the gateway knows no file"),
                "name the file with --file",
            )
        })
    }
}
