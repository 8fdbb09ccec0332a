//! Measures how long `tightwire restart` holds up the packets of many active peers. Needs root.
//!
//! The peers send in turn through a gateway on veth, and each packet carries the time of its sending.
//! The longest delay during a restart is its pause, together with the time to catch up. The run fails
//! if a packet is lost, a handshake is needed, or the median delay misses the target.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tightwire_sys::sockopt;
use tightwire_tests::Crowd;
use tightwire_tests::network::Family;
use tightwire_tests::restart::restart;
use tightwire_tests::rig::Setup;

const PEERS: usize = 10_000;
const PER_SECOND: u32 = 5000;
const ROUNDS: usize = 9;
/// The traffic before and after each restart.
const MARGIN: Duration = Duration::from_millis(300);
const TARGET_MS: u128 = 100;

fn main() -> Result<()> {
    let mut network = Setup::FAST.network();
    let mut crowd = Crowd::new(PEERS, &network.router, &network.near, &network.ours)?;
    network.ours.peers = crowd.peers(false);
    let gateway = network.start();
    let attendance = crowd.call(0..PEERS, 256, Duration::from_secs(60))?;
    ensure!(attendance.arrived == PEERS, "{attendance:?}");
    let sink = network.near.host(Family::V4).udp_socket()?;
    sockopt::set_buffers(&sink, 16 << 20)?;
    sink.set_read_timeout(Some(MARGIN))?;
    let (to, before) = (sink.local_addr()?, gateway.status()?.handshakes.completed);

    println!("{PEERS} peers with sessions, {PER_SECOND} packets a second.");
    println!(
        "{:10} {:>12} {:>14} {:>6}",
        "", "takes, ms", "longest delay", "lost"
    );
    let (mut turns, mut delays, mut all_lost) = ((0..PEERS).cycle(), Vec::new(), 0);
    for round in 0..=ROUNDS {
        let (start, is_over) = (Instant::now(), AtomicBool::new(false));
        let send = || {
            let mut sent = 0;
            while !is_over.load(Relaxed) {
                let due = Duration::from_secs(sent) / PER_SECOND;
                thread::sleep(due.saturating_sub(start.elapsed()));
                let stamp = (start.elapsed().as_nanos() as u64).to_le_bytes();
                crowd.send_data(turns.next().unwrap_or(0), to, &stamp)?;
                sent += 1;
            }
            anyhow::Ok(sent)
        };
        let receive = || {
            let (mut stamp, mut received, mut longest) = ([0; 8], 0, Duration::ZERO);
            while !is_over.load(Relaxed) || sink.peek(&mut stamp).is_ok() {
                if sink.recv(&mut stamp).is_ok() {
                    let sent_at = Duration::from_nanos(u64::from_le_bytes(stamp));
                    (received, longest) = (received + 1, longest.max(start.elapsed() - sent_at));
                }
            }
            (received, longest)
        };
        let (took, sent, (received, longest)) = thread::scope(|scope| {
            let (sender, receiver) = (scope.spawn(send), scope.spawn(receive));
            thread::sleep(MARGIN);
            let began = Instant::now();
            // The first round shows what the machine delays by itself.
            let restarted = scope
                .spawn(|| (round > 0).then(|| restart(&gateway)))
                .join();
            let took = began.elapsed();
            thread::sleep(MARGIN);
            is_over.store(true, Relaxed);
            restarted.expect("the restart succeeds");
            (took, sender.join().unwrap(), receiver.join().unwrap())
        });
        let name = if round > 0 { "restart" } else { "no restart" };
        let (took, longest, lost) = (took.as_millis(), longest.as_millis(), sent? - received);
        println!("{name:10} {took:12} {longest:11} ms {lost:6}");
        delays.extend((round > 0).then_some(longest));
        all_lost += lost;
    }
    delays.sort_unstable();
    let (median, handshakes) = (
        delays[ROUNDS / 2],
        gateway.status()?.handshakes.completed - before,
    );
    println!("median delay: {median} ms; handshakes: {handshakes}");
    ensure!(
        (all_lost, handshakes) == (0, 0),
        "the peers have noticed a restart"
    );
    ensure!(median < TARGET_MS, "the target is under {TARGET_MS} ms");
    Ok(())
}
