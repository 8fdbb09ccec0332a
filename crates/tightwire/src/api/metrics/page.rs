//! Caches the rendered page, so that clients that scrape at about the same time share it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, Sender};
use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::Error;

use super::MAX_CLIENTS;
use crate::Failure;

/// Counted from the end of rendering, so that the control thread gets a break however long that
/// takes.
const LIFETIME: Duration = Duration::from_secs(1);

/// A failure is cached too, since retrying at once would add load to a gateway in trouble.
pub type Page = Arc<Result<String, Failure>>;

#[derive(Clone)]
pub struct Pages(Sender<Sender<Page>>);

impl Pages {
    pub fn start(
        render: impl Fn() -> Result<String, Failure> + Send + 'static,
    ) -> Result<Self, Error> {
        let (sender, requests) = channel::bounded(MAX_CLIENTS);
        let serve = move || share(&requests, render);
        threads::spawn("metrics-page", Role::PLAIN, serve)?;
        Ok(Self(sender))
    }

    /// Returns `None` if no page is ready by the deadline.
    pub fn get(&self, deadline: Instant) -> Option<Page> {
        let (reply, page) = channel::bounded(1);
        self.0.send_deadline(reply, deadline).ok()?;
        page.recv_deadline(deadline).ok()
    }
}

fn share(requests: &Receiver<Sender<Page>>, render: impl Fn() -> Result<String, Failure>) {
    for first in requests {
        let page = Arc::new(render());
        let expiry = Instant::now() + LIFETIME;
        let mut next = Some(first);
        while let Some(client) = next {
            let _ = client.send(Arc::clone(&page));
            // `recv_deadline` returns a queued request even after the deadline.
            let is_fresh = Instant::now() < expiry;
            next = is_fresh
                .then(|| requests.recv_deadline(expiry).ok())
                .flatten();
        }
    }
}
