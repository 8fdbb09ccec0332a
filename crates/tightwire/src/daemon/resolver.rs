//! Turns endpoints' host names into addresses, on threads that may block.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::thread::{self, Builder};
use std::time::Duration;

use crossbeam::channel::{self, Receiver, Sender};
use tightwire_config::{Endpoint, Tunnel};
use tightwire_engine::TunnelId;
use tightwire_linux::{Bell, Context};
use tightwire_protocol::PeerId;

use crate::Failure;

const THREADS: usize = 8;
/// How long start-up waits for answers: a full tunnel's routes may hide the name server afterwards.
const FIRST_WAIT: Duration = Duration::from_secs(3);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(60);

pub type Resolved = (TunnelId, PeerId, SocketAddr);

#[derive(Clone)]
struct Lookup {
    tunnel: TunnelId,
    peer: PeerId,
    host: String,
    port: u16,
}

/// Returns once every name has been tried, or after three seconds. Each name that resolves, now or
/// later, is answered once.
pub fn start(tunnels: &[Tunnel], bell: &Arc<Bell>) -> Result<Receiver<Resolved>, Failure> {
    let mut lookups = Vec::new();
    for (config, tunnel) in tunnels.iter().zip((0..).map(TunnelId)) {
        for (config, peer) in config.peers.iter().zip((0..).map(PeerId)) {
            if let Some(Endpoint::Name { host, port }) = config.endpoint.clone() {
                lookups.push(Lookup {
                    tunnel,
                    peer,
                    host,
                    port,
                });
            }
        }
    }
    let (answers, receiver) = channel::bounded(lookups.len());
    let (first_pass, all_tried) = channel::bounded::<()>(0);
    for share in lookups.chunks(lookups.len().div_ceil(THREADS).max(1)) {
        let (share, answers) = (share.to_vec(), answers.clone());
        let (bell, first_pass) = (Arc::clone(bell), first_pass.clone());
        let work = move || resolve_all(share, &answers, &bell, first_pass);
        Builder::new()
            .name("resolver".into())
            .spawn(work)
            .to("start a thread")?;
    }
    drop(first_pass);
    let _ = all_tried.recv_timeout(FIRST_WAIT);
    Ok(receiver)
}

fn resolve_all(
    mut lookups: Vec<Lookup>,
    answers: &Sender<Resolved>,
    bell: &Bell,
    first_pass: Sender<()>,
) {
    let (mut first_pass, mut pause) = (Some(first_pass), FIRST_RETRY);
    loop {
        lookups.retain(|lookup| match lookup.resolve() {
            Ok(address) => {
                // There is room for every answer.
                let _ = answers.send((lookup.tunnel, lookup.peer, address));
                bell.ring();
                false
            }
            Err(error) => {
                if first_pass.is_some() {
                    tracing::warn!(
                        "cannot resolve {}, and will keep trying: {error}",
                        lookup.host
                    );
                }
                true
            }
        });
        first_pass = None;
        if lookups.is_empty() {
            return;
        }
        thread::sleep(pause);
        pause = SLOWEST_RETRY.min(pause * 2);
    }
}

impl Lookup {
    /// The C library puts the address that suits this host best first.
    fn resolve(&self) -> io::Result<SocketAddr> {
        let mut addresses = (self.host.as_str(), self.port).to_socket_addrs()?;
        addresses.next().ok_or(ErrorKind::NotFound.into())
    }
}
