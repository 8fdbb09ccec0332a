//! How other threads have work done on the control thread.

use std::sync::Arc;

use crossbeam::channel::{self, Receiver, Sender};
use tightwire_dataplane::TunnelId;
use tightwire_sys::EventFd;

use super::control::{Common, Control};
use super::tunnel::Tunnel;

/// Jobs that can wait. The threads behind further ones block.
const CAPACITY: usize = 64;

pub type Job = Box<dyn FnOnce(&mut Control) + Send>;

#[derive(Clone)]
pub struct Mailbox {
    jobs: Sender<Job>,
    bell: Arc<EventFd>,
}

impl Mailbox {
    pub fn new(bell: Arc<EventFd>) -> (Self, Receiver<Job>) {
        let (jobs, receiver) = channel::bounded(CAPACITY);
        (Self { jobs, bell }, receiver)
    }

    /// Waits for the result. `None` if the control thread has ended.
    pub fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Control) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = channel::bounded(1);
        let job = Box::new(move |control: &mut Control| _ = reply.send(job(control)));
        self.jobs.send(job).ok()?;
        self.bell.ring();
        answer.recv().ok()
    }

    /// `None` also if the tunnel has stopped.
    pub fn call_on<T: Send + 'static>(
        &self,
        id: TunnelId,
        job: impl FnOnce(&mut Tunnel, &mut Common) -> T + Send + 'static,
    ) -> Option<T> {
        self.call(move |control| control.with_tunnel(id, job))?
    }
}
