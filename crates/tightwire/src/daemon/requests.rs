//! Serves a tunnel's clients. Answers are written on their own threads, so that a slow reader does
//! not hold up the control thread.

use std::cell::Cell;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam::channel::Sender;
use tightwire_dataplane::{Tap, TunnelId, Update};
use tightwire_sys::clock;

use super::explain;
use super::mailbox::Mailbox;
use super::supervisor::{Kept, Wish};
use super::tunnel::{has_file, missing};
use crate::Failure;
use crate::api::capture::{Filter, Record};
use crate::api::control_socket::{self, Caller, Claim, Verb};
use crate::api::uapi;

/// In one process. Each costs the lanes a copy of every packet that it wants.
const MAX_CAPTURES: usize = 4;
/// A tap has room for what 4 million packets a second leave in this time.
const CAPTURE_PAUSE: Duration = Duration::from_millis(2);
const HEARTBEAT: Duration = Duration::from_millis(100);

/// What all of a process's clients have in common.
pub struct Desk {
    pub mailbox: Mailbox,
    pub wishes: Sender<Wish>,
    /// The control thread takes jobs.
    pub is_running: AtomicBool,
    /// The up hooks have run too.
    pub is_ready: AtomicBool,
    captures: AtomicUsize,
}

impl Desk {
    pub fn new(mailbox: Mailbox, wishes: Sender<Wish>) -> Arc<Self> {
        Arc::new(Self {
            mailbox,
            wishes,
            is_running: AtomicBool::new(false),
            is_ready: AtomicBool::new(false),
            captures: AtomicUsize::new(0),
        })
    }

    /// Claims the tunnel's name.
    pub fn serve_commands(self: &Arc<Self>, id: TunnelId, name: &str) -> Result<Claim, Failure> {
        let (claim, desk, name) = (Claim::new(name)?, Arc::clone(self), name.to_owned());
        let serve = move |caller| desk.serve(id, &name, caller);
        control_socket::serve(&claim, serve)?;
        Ok(claim)
    }

    pub fn serve_uapi(&self, tunnel: &Kept) -> Result<Claim, Failure> {
        let (claim, mailbox) = (Claim::uapi(&tunnel.file.name)?, self.mailbox.clone());
        let wg_quick_down = has_file(&tunnel.file).then(|| Arc::clone(&tunnel.wg_quick_down));
        let id = tunnel.id;
        let serve = move |caller: Caller| {
            let has_asked = Cell::new(false);
            let get = || {
                has_asked.set(true);
                mailbox.call(move |control| control.device(id))?
            };
            let set = |change| {
                has_asked.set(true);
                mailbox.call_on(id, |tunnel, common| tunnel.set(change, common))
            };
            // Fails only if the client has gone or stalls, and that is its own affair.
            let _ = uapi::converse(caller.stream(), get, set);
            if let Some(wg_quick_down) = wg_quick_down.as_ref().filter(|_| !has_asked.get()) {
                wg_quick_down.watch();
            }
        };
        control_socket::serve(&claim, serve)?;
        Ok(claim)
    }

    /// Without an answer the tunnel has stopped, which the client concludes too.
    fn serve(&self, id: TunnelId, name: &str, caller: Caller) {
        let verb = match caller.read_verb() {
            Ok(verb) => verb,
            Err(failure) => return caller.answer::<()>(Err(failure)),
        };
        let is_early = |stage: &AtomicBool| !stage.load(Ordering::Acquire);
        match verb {
            Verb::Down => {
                let _ = self.wishes.send(Wish::Down(id, caller));
            }
            _ if is_early(&self.is_running)
                || matches!(verb, Verb::Show | Verb::Reload) && is_early(&self.is_ready) =>
            {
                let cause = format_args!("{name} is still starting");
                caller.answer::<()>(Err(Failure::new(cause, "try again in a moment")));
            }
            Verb::Reload => _ = self.wishes.send(Wish::Reload(id, caller)),
            Verb::Show | Verb::Peek => {
                let statuses = self.mailbox.call(move |control| control.statuses(Some(id)));
                let mut status = statuses.and_then(|all| all.map(|mut all| all.pop()).transpose());
                if let (Verb::Show, Some(Ok(status))) = (verb, &mut status) {
                    missing::report(&self.mailbox, id, status);
                }
                status.into_iter().for_each(|status| caller.answer(status));
            }
            Verb::Explain(question) => {
                let steps = self
                    .mailbox
                    .call(move |it| explain::follow(it, id, question));
                steps
                    .flatten()
                    .into_iter()
                    .for_each(|steps| caller.answer(steps));
            }
            Verb::Capture(filter) => {
                if self.captures.fetch_add(1, Ordering::Relaxed) < MAX_CAPTURES {
                    // It ends with an error, when the client goes.
                    let _ = self.capture(id, filter, &caller);
                } else {
                    let cause = format_args!("{MAX_CAPTURES} captures run already");
                    caller.answer::<()>(Err(Failure::new(cause, "end one of them")));
                }
                self.captures.fetch_sub(1, Ordering::Relaxed);
            }
        }
    }

    fn capture(&self, id: TunnelId, filter: Filter, caller: &Caller) -> io::Result<()> {
        let tap = Tap::new(id, move |seen| filter.matches(seen.is_sealed, seen.bytes));
        let update = Update::Tap(Arc::downgrade(&tap));
        let attached = self.mailbox.call_on(id, |tunnel, common| {
            common.lanes.send(update);
            tunnel.lifeline()
        });
        let Some(lifeline) = attached else {
            return Ok(());
        };
        caller.answer(Ok(()));
        // A slow reader only misses packets.
        caller.stream().set_write_timeout(None)?;
        let mut out = BufWriter::new(caller.stream());
        let booted = clock::wall().saturating_sub(Duration::from_nanos(clock::now().as_nanos()));
        let mut next_beat = Instant::now();
        while lifeline.strong_count() > 0 {
            let missed = tap.missed();
            match tap.poll() {
                Some(seen) => Record {
                    at: booted + Duration::from_nanos(seen.at.as_nanos()),
                    missed,
                    is_sealed: seen.is_sealed,
                    is_inbound: seen.is_inbound,
                    is_stray: seen.is_source_refused,
                    packet: seen.bytes.into(),
                }
                .write(&mut out)?,
                None if Instant::now() < next_beat => thread::sleep(CAPTURE_PAUSE),
                None => {
                    Record {
                        missed,
                        ..Record::default()
                    }
                    .write(&mut out)?;
                    out.flush()?;
                    next_beat = Instant::now() + HEARTBEAT;
                }
            }
        }
        out.flush()
    }
}
