//! Serves the control socket and the UAPI socket of each tunnel. Each client has its own thread,
//! so a slow reader does not hold up the control thread.

use std::cell::Cell;
use std::io::{self, BufWriter, Write};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam::channel::Sender;
use tightwire_dataplane::{Tap, TunnelId, Update};
use tightwire_device::has_file;
use tightwire_sys::clock;

use super::caller::{self, Access};
use super::control::ControlHandle;
use super::supervisor::{self, ManagedTunnel};
use super::{explain, flows, missing, probe};
use crate::Failure;
use crate::api::capture::{Filter, Record};
use crate::api::control_socket::{self, Claim, Client, Request};
use crate::api::status::{PeerFilter, Status};
use crate::api::{metrics, uapi};

/// The limit for the process. Each capture makes the lanes copy every packet that it matches.
const MAX_CAPTURES: usize = 4;
/// How long an idle capture sleeps. At 4 million packets a second, its queue fills in this time.
const CAPTURE_PAUSE: Duration = Duration::from_millis(2);
/// An empty record is sent this often, which shows when the client has gone.
const HEARTBEAT: Duration = Duration::from_millis(100);

pub struct ControlServer {
    pub control: ControlHandle,
    supervisor: Sender<supervisor::Request>,
    /// Set once the control thread takes jobs.
    pub is_running: AtomicBool,
    /// Set once the up hooks have run too.
    pub is_ready: AtomicBool,
    captures: AtomicUsize,
    /// Clients get the flows in turn, since the copy of a full table takes over 100 MB.
    listing_flows: Mutex<()>,
}

impl ControlServer {
    pub fn new(control: ControlHandle, supervisor: Sender<supervisor::Request>) -> Arc<Self> {
        // Finding this out takes a descriptor, which may be lacking when a client comes.
        let _ = caller::own_namespace();
        Arc::new(Self {
            control,
            supervisor,
            is_running: AtomicBool::new(false),
            is_ready: AtomicBool::new(false),
            captures: AtomicUsize::new(0),
            listing_flows: Mutex::default(),
        })
    }

    /// Claims the tunnel's name, and serves its control socket until the claim is dropped.
    pub fn serve_commands(self: &Arc<Self>, id: TunnelId, name: &str) -> Result<Claim, Failure> {
        self.serve_claim(id, name, Claim::new(name)?)
    }

    pub fn serve_claim(
        self: &Arc<Self>,
        id: TunnelId,
        name: &str,
        claim: Claim,
    ) -> Result<Claim, Failure> {
        let (server, name) = (Arc::clone(self), name.to_owned());
        control_socket::serve(&claim, move |client| server.serve(id, &name, client))?;
        Ok(claim)
    }

    /// Binds the tunnel's socket for `wg`, unless it has inherited one, and serves it.
    pub fn serve_uapi(&self, tunnel: &mut ManagedTunnel) -> Result<(), Failure> {
        let claim = (tunnel.uapi.take()).map_or_else(|| Claim::uapi(&tunnel.file.name), Ok)?;
        let control = self.control.clone();
        let wg_quick_down = has_file(&tunnel.file).then(|| Arc::clone(&tunnel.wg_quick_down));
        let (id, name) = (tunnel.id, tunnel.file.name.clone());
        let serve = move |client: Client| {
            let has_asked = Cell::new(false);
            let admit = || {
                has_asked.set(true);
                let may = caller::admits_wg(client.stream(), &control, id, &name);
                if !may {
                    tracing::warn!(target: "recurring",
                        "{name}: `wg` was refused, since it may mean another device of that name; \
                         run it in the network namespace of this tunnel's device"
                    );
                }
                may.then_some(())
            };
            let get = || {
                admit()?;
                control.call(move |it| it.snapshot(id))?
            };
            let set = |change| {
                admit()?;
                control.call_on(id, |tunnel, shared| tunnel.set(change, shared))
            };
            // This fails only if the client has gone or stalls.
            let _ = uapi::serve(client.stream(), get, set);
            // A connection without a request may come from `wg-quick down`.
            if let Some(wg_quick_down) = wg_quick_down.as_ref().filter(|_| !has_asked.get())
                && caller::access(client.stream(), Some(&control), id) == Access::Inside
            {
                drop(client.take_pass());
                wg_quick_down.watch(client.stream());
            }
        };
        control_socket::serve(&claim, serve)?;
        tunnel.uapi = Some(claim);
        Ok(())
    }

    pub fn serve_metrics(self: &Arc<Self>, listener: &metrics::Listener) -> Result<(), Failure> {
        let (control, server) = (self.control.clone(), Arc::clone(self));
        let statuses = move || control.call(|it| it.statuses(None, &PeerFilter::All));
        let is_ready = move || {
            let answered = server.control.call(|it| it.gather().map(drop));
            answered.unwrap_or(Err(Failure::with_optional_cure(
                "the gateway is stopping",
                None,
            )))?;
            Ok(server.is_ready.load(Ordering::Acquire))
        };
        listener.serve(move || statuses().unwrap_or(Ok(Vec::new())), is_ready)
    }

    /// If the tunnel has stopped, the connection is closed without an answer.
    fn serve(&self, id: TunnelId, name: &str, client: Client) {
        let request = match client.read_request() {
            Ok(request) => request,
            Err(failure) => return client.answer::<()>(Err(failure)),
        };
        let is_early = |flag: &AtomicBool| !flag.load(Ordering::Acquire);
        let control = Some(&self.control).filter(|_| !is_early(&self.is_running));
        let needed = needed_access(&request);
        if needed > Access::Namesake && caller::access(client.stream(), control, id) < needed {
            return client.answer::<()>(Err(control_socket::in_other_namespace(name)));
        }
        // A restart answers the requests that are queued for the supervisor, so it need not wait for them.
        let pass = client.take_pass();
        let pass_on = |request| _ = self.supervisor.send(request);
        match request {
            Request::IsHere => client.answer(Ok(())),
            Request::Down => pass_on(supervisor::Request::Stop(id, Some(client))),
            _ if is_early(&self.is_running)
                || matches!(
                    request,
                    Request::Show
                        | Request::Reload
                        | Request::ReloadAll
                        | Request::Restart
                        | Request::Process
                        | Request::Health
                        | Request::ReloadPeer(_)
                ) && is_early(&self.is_ready) =>
            {
                let cause = format_args!("{name} is still starting");
                client.answer::<()>(Err(Failure::new(cause, "try again in a moment")));
            }
            Request::Reload => pass_on(supervisor::Request::Reload(Some(id), client)),
            Request::ReloadAll => pass_on(supervisor::Request::Reload(None, client)),
            Request::Restart => pass_on(supervisor::Request::Restart(client)),
            Request::Process => pass_on(supervisor::Request::Process(client)),
            Request::ReloadPeer(key) => match key.parse() {
                Ok(key) => pass_on(supervisor::Request::ReloadPeer(id, key, client)),
                Err(error) => client.answer::<()>(Err(Failure::new(error, "give a public key"))),
            },
            Request::Show => self.send_status(id, PeerFilter::All, &client, |status| {
                missing::report(&self.control, id, status);
            }),
            Request::Peek => self.send_status(id, PeerFilter::All, &client, |_| {}),
            Request::PeekAt(peers) => self.send_status(id, peers, &client, |_| {}),
            Request::Health => self.send_status(id, PeerFilter::Failing, &client, |_| {}),
            Request::Probe(request) => {
                let outcome = probe::run(&self.control, id, request);
                outcome.into_iter().for_each(|it| client.answer(it));
            }
            Request::Explain(question) => {
                let steps = explain::explain(&self.control, id, question);
                steps.into_iter().for_each(|steps| client.answer(steps));
            }
            Request::Flows => {
                let _turn = self.listing_flows.lock();
                // This fails only if the client has gone or stalls.
                let _ = flows::send(&self.control, id, &client);
            }
            Request::Capture(filter) => {
                // A capture never ends by itself.
                drop(pass);
                if self.captures.fetch_add(1, Ordering::Relaxed) < MAX_CAPTURES {
                    // A capture ends with an error when the client disconnects.
                    let _ = self.capture(id, filter, &client);
                } else {
                    let cause = format_args!("{MAX_CAPTURES} captures run already");
                    client.answer::<()>(Err(Failure::new(cause, "end one of them")));
                }
                self.captures.fetch_sub(1, Ordering::Relaxed);
            }
        }
    }

    fn send_status(
        &self,
        id: TunnelId,
        peers: PeerFilter,
        client: &Client,
        complete: impl FnOnce(&mut Status),
    ) {
        let statuses = self.control.call(move |it| it.statuses(Some(id), &peers));
        if let Some(mut status) = statuses.and_then(|all| all.map(|mut all| all.pop()).transpose())
        {
            _ = status.as_mut().map(complete);
            client.answer(status);
        }
    }

    fn capture(&self, id: TunnelId, filter: Filter, client: &Client) -> io::Result<()> {
        let tap = Tap::new(id, move |packet| {
            filter.matches(packet.is_encrypted, packet.bytes)
        });
        let update = Update::Tap(Arc::downgrade(&tap));
        let attached = self.control.call_on(id, |tunnel, shared| {
            shared.lanes.send(update);
            tunnel.lifetime()
        });
        let Some(lifetime) = attached else {
            return Ok(());
        };
        client.answer(Ok(()));
        // A slow reader misses packets, but is not disconnected.
        client.stream().set_write_timeout(None)?;
        let mut out = BufWriter::new(client.stream());
        let boot_time = clock::wall().saturating_sub(Duration::from_nanos(clock::now().as_nanos()));
        let mut next_heartbeat = Instant::now();
        while lifetime.strong_count() > 0 {
            let missed = tap.missed();
            match tap.poll() {
                Some(packet) => Record {
                    at: boot_time + Duration::from_nanos(packet.at.as_nanos()),
                    missed,
                    is_encrypted: packet.is_encrypted,
                    is_inbound: packet.is_inbound,
                    is_source_not_allowed: packet.is_source_not_allowed,
                    packet: packet.bytes.into(),
                }
                .write(&mut out)?,
                None if Instant::now() < next_heartbeat => thread::sleep(CAPTURE_PAUSE),
                None => {
                    Record {
                        missed,
                        ..Record::default()
                    }
                    .write(&mut out)?;
                    out.flush()?;
                    next_heartbeat = Instant::now() + HEARTBEAT;
                }
            }
        }
        out.flush()
    }
}

fn needed_access(request: &Request) -> Access {
    match request {
        // An upgrade of the package restarts the processes of all namespaces.
        Request::Process | Request::Restart => Access::Namesake,
        Request::Show
        | Request::Peek
        | Request::PeekAt(_)
        | Request::Probe(_)
        | Request::Explain(_)
        | Request::Capture(_)
        | Request::Flows
        | Request::Down
        | Request::Reload
        | Request::ReloadPeer(_)
        | Request::ReloadAll => Access::Outside,
        // A health check must not pass because another namespace's tunnel runs.
        Request::Health | Request::IsHere => Access::Inside,
    }
}
