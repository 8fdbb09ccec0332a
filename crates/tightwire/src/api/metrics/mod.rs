//! Prometheus metrics, over HTTP.

mod families;
mod http;
mod page;
#[cfg(test)]
pub mod sample;
mod seats;
#[cfg(test)]
mod tests;
mod text;

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::thread;
use std::time::Duration;

use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::Error;

use crate::Failure;
use crate::api::status::Status;
use page::Pages;
use seats::Seats;

/// The pause while there is no descriptor for another client.
const BACK_OFF: Duration = Duration::from_millis(50);

pub struct Listener(TcpListener);

impl Listener {
    pub fn bind(address: SocketAddr) -> Result<Self, Failure> {
        // A predecessor that has just been killed may still have the port.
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

    /// Answers on threads of its own, until the process ends. `statuses` gives one for each tunnel.
    pub fn serve(
        self,
        statuses: impl Fn() -> Result<Vec<Status>, Failure> + Send + Sync + 'static,
    ) -> Result<(), Failure> {
        let pages = Pages::start(move || Ok(families::render(&statuses()?)))?;
        threads::spawn("metrics", Role::PLAIN, move || self.accept(&pages))?;
        Ok(())
    }

    fn accept(&self, pages: &Pages) {
        let mut seats = Seats::default();
        loop {
            let Ok((stream, _)) = self.0.accept() else {
                thread::sleep(BACK_OFF);
                continue;
            };
            let (client, pages) = (seats.admit(stream), pages.clone());
            // It fails only if the client has gone or stalls, and that is its own affair.
            let answer = move || _ = http::answer(&client, &pages);
            if let Err(error) = threads::spawn_alike("metrics-client", answer) {
                tracing::warn!("cannot serve metrics to a client: {}", error.to_line());
            }
        }
    }
}
