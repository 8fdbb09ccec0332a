//! Lets other threads run a closure on the control thread, and wait for its result.

use std::sync::Arc;

use crossbeam::channel::{self, Receiver, Sender};
use tightwire_dataplane::TunnelId;
use tightwire_sys::EventFd;

use super::{Control, Shared, Tunnel};

/// Jobs that can be queued. Further callers block.
const CAPACITY: usize = 64;

pub type Job = Box<dyn FnOnce(&mut Control) + Send>;

#[derive(Clone)]
pub struct ControlHandle {
    jobs: Sender<Job>,
    waker: Arc<EventFd>,
}

impl ControlHandle {
    pub fn new(waker: Arc<EventFd>) -> (Self, Receiver<Job>) {
        let (jobs, receiver) = channel::bounded(CAPACITY);
        (Self { jobs, waker }, receiver)
    }

    /// Returns `None` if the control thread has ended.
    pub fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Control) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, result) = channel::bounded(1);
        let job = Box::new(move |control: &mut Control| _ = reply.send(job(control)));
        self.jobs.send(job).ok()?;
        self.waker.notify();
        result.recv().ok()
    }

    /// Returns `None` if the tunnel has stopped.
    pub fn call_on<T: Send + 'static>(
        &self,
        id: TunnelId,
        job: impl FnOnce(&mut Tunnel, &mut Shared) -> T + Send + 'static,
    ) -> Option<T> {
        self.call(move |control| {
            let tunnel = super::find(&mut control.tunnels, id)?;
            Some(job(tunnel, &mut control.shared))
        })?
    }
}
