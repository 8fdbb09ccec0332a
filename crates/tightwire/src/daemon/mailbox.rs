//! What signals and commands ask of the control thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::Builder;

use crossbeam::channel::{self, Receiver, Sender};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tightwire_engine::TunnelId;
use tightwire_linux::{Bell, Context};

use crate::Failure;
use crate::control_socket::{self, Caller, Claim, Verb};
use crate::status::Status;

/// Requests that can wait. The threads behind further ones block.
const CAPACITY: usize = 64;

pub enum Request {
    Show(TunnelId, Sender<Result<Status, Failure>>),
    Down(TunnelId, Caller),
    Stop,
}

#[derive(Clone)]
pub struct Mailbox {
    requests: Sender<Request>,
    bell: Arc<Bell>,
    is_ready: Arc<AtomicBool>,
}

impl Mailbox {
    pub fn new(bell: Arc<Bell>) -> (Self, Receiver<Request>) {
        let (requests, receiver) = channel::bounded(CAPACITY);
        let mailbox = Self {
            requests,
            bell,
            is_ready: Arc::default(),
        };
        (mailbox, receiver)
    }

    /// From now on `show` succeeds.
    pub fn announce_ready(&self) {
        self.is_ready.store(true, Ordering::Release);
    }

    pub fn forward_signals(&self) -> Result<(), Failure> {
        let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP]).to("catch signals")?;
        let mailbox = self.clone();
        let forward = move || {
            for signal in &mut signals {
                if signal == SIGHUP {
                    tracing::warn!("SIGHUP changes nothing; restart to apply a changed file");
                } else {
                    mailbox.post(Request::Stop);
                }
            }
        };
        Builder::new()
            .name("signals".into())
            .spawn(forward)
            .to("start a thread")?;
        Ok(())
    }

    /// Claims the tunnel's name, and forwards the commands for it.
    pub fn forward_commands(&self, id: TunnelId, name: &str) -> Result<Claim, Failure> {
        let claim = Claim::new(name)?;
        let (mailbox, name) = (self.clone(), name.to_owned());
        let forward = move |verb, caller| match verb {
            Verb::Down => mailbox.post(Request::Down(id, caller)),
            Verb::Show => mailbox.show(id, &name, caller),
        };
        control_socket::serve(&claim, forward).to("start a thread")?;
        Ok(claim)
    }

    /// The answer is written here, so that a slow reader does not hold up the control thread.
    fn show(&self, id: TunnelId, name: &str, caller: Caller) {
        if !self.is_ready.load(Ordering::Acquire) {
            let cause = format_args!("{name} is still starting");
            return caller.answer::<()>(Err(Failure::new(cause, "try again in a moment")));
        }
        let (reply, answer) = channel::bounded(1);
        self.post(Request::Show(id, reply));
        // Without an answer the tunnel has stopped, which the client concludes too.
        if let Ok(status) = answer.recv() {
            caller.answer(status);
        }
    }

    fn post(&self, request: Request) {
        if self.requests.send(request).is_ok() {
            self.bell.ring();
        }
    }
}
