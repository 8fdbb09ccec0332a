//! Prometheus metrics and health probes, over HTTP.

mod families;
mod http;
mod page;
#[cfg(test)]
pub mod sample;
#[cfg(test)]
mod tests;
mod text;

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use tightwire_sys::{Context, Error};

use crate::Failure;
use crate::api::acceptor::{Acceptor, Eviction};
use crate::api::gate;
use crate::api::status::Status;
use page::Pages;

const MAX_CLIENTS: usize = 32;
const ACCEPTOR: Acceptor = Acceptor {
    thread_name: "metrics",
    client_thread_name: "metrics-client",
    max_clients: MAX_CLIENTS,
    eviction: Eviction::DisconnectOne,
    gate: &gate::OTHERS,
};

pub struct Listener(TcpListener);

impl Listener {
    pub fn bind(address: SocketAddr) -> Result<Self, Failure> {
        // A gateway that has just been killed may still hold the port.
        let bound = tightwire_sys::retry_while(ErrorKind::AddrInUse, || TcpListener::bind(address));
        bound.map(Self).map_err(|os| {
            let error = Error::system(format_args!("serve metrics on {address}"), &os);
            let cure = match os.kind() {
                ErrorKind::AddrInUse => {
                    "stop what listens there (`ss -ltnp` names it), such as another exporter, \
                     or change `listen` under [metrics]"
                }
                ErrorKind::AddrNotAvailable => {
                    "set `listen` under [metrics] to an address of this host, such as 127.0.0.1"
                }
                ErrorKind::PermissionDenied => {
                    "grant CAP_NET_BIND_SERVICE, or give `listen` under [metrics] a port above 1023"
                }
                _ if error.help().is_some() => return error.into(),
                _ => "change `listen` under [metrics]",
            };
            error.with_cure(cure).into()
        })
    }

    /// Serves from new threads until the process ends. `statuses` returns every tunnel's status.
    /// `is_ready` fails if a thread does not answer, and costs the same for any number of peers.
    pub fn serve(
        &self,
        statuses: impl Fn() -> Result<Vec<Status>, Failure> + Send + Sync + 'static,
        is_ready: impl Fn() -> Result<bool, Failure> + Send + Sync + 'static,
    ) -> Result<(), Failure> {
        let site = http::Site {
            metrics: Pages::start(move || Ok(families::render(&statuses()?)))?,
            health: Pages::start(move || {
                Ok(if is_ready()? {
                    http::READY
                } else {
                    http::STARTING
                }
                .into())
            })?,
        };
        let listener = self.0.try_clone().to("serve metrics")?;
        // An error only means that the client has gone or stalled.
        Ok(ACCEPTOR.spawn(listener, move |client| _ = http::answer(&client, &site))?)
    }
}

impl From<OwnedFd> for Listener {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into())
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
