//! One page for all clients that ask at about the same time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{self, Receiver, Sender};
use tightwire_sandbox::threads::{self, Role};
use tightwire_sys::Error;

use super::seats::MAX_CLIENTS;
use crate::Failure;

/// Counted from when a page is finished, so the control thread rests however long one takes.
const LIFETIME: Duration = Duration::from_secs(1);

/// A failure is shared too: asking again at once would add to the gateway's trouble.
pub type Page = Arc<Result<String, Failure>>;

#[derive(Clone)]
pub struct Pages(Sender<Sender<Page>>);

impl Pages {
    pub fn start(
        render: impl Fn() -> Result<String, Failure> + Send + 'static,
    ) -> Result<Self, Error> {
        let (sender, requests) = channel::bounded(MAX_CLIENTS);
        threads::spawn("metrics-page", Role::PLAIN, move || {
            share(&requests, render)
        })?;
        Ok(Self(sender))
    }

    /// `None` if there is none by then.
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
            // `recv_deadline` takes what is waiting even after the deadline.
            let is_fresh = Instant::now() < expiry;
            next = is_fresh
                .then(|| requests.recv_deadline(expiry).ok())
                .flatten();
        }
    }
}
