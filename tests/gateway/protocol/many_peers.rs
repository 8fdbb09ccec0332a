//! Thousands of peers at once, and more than a tunnel may have.

use std::io::{BufWriter, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use rustix::io::Errno;
use tightwire_config::limits;
use tightwire_tests::network::{Family, WAN};
use tightwire_tests::overload::while_stopped;
use tightwire_tests::rig::{Network, Setup, exclusive_cpus, link_counts, wait_for_status};
use tightwire_tests::{Crowd, binary, wait_up_to};

/// Well above the 512 that put a tunnel under load.
const PEERS: usize = 1500;
const LIMIT: Duration = Duration::from_secs(120);

fn with_crowd(with_endpoints: bool) -> (Network, Crowd) {
    let mut network = Setup::FAST.network();
    let crowd = Crowd::new(PEERS, &network.router, &network.near, &network.ours).unwrap();
    network.ours.peers = crowd.peers(with_endpoints);
    (network, crowd)
}

#[test]
fn peers_that_all_initiate_at_once_all_get_through() {
    let _exclusive = exclusive_cpus();
    let (network, mut crowd) = with_crowd(false);
    let mut gateway = network.start();
    let wan = || link_counts(&network.near.gateway, WAN, "rx").1;
    let (before, mut attendance) = (wan(), None);
    thread::scope(|scope| {
        // The gateway is stopped so that the initiations queue up, however fast it is.
        while_stopped(&mut gateway, |_| {
            scope.spawn(|| attendance = Some(crowd.call(0..PEERS, PEERS, LIMIT).unwrap()));
            let have_called = || Ok((wan() >= before + PEERS as u64).then_some(()));
            wait_up_to(LIMIT, "all to initiate", have_called).unwrap();
        });
    });
    let attendance = attendance.unwrap();
    assert_eq!(attendance.arrived, PEERS, "{attendance:?}");
    assert!(attendance.cookies >= PEERS / 2, "{attendance:?}");
    let status = wait_for_status(&gateway, "every handshake to be counted", |status| {
        status.peers.iter().all(|peer| peer.latest_handshake > 0)
    });
    assert!(status.packets.fast.decrypted >= PEERS as u64 * 9 / 10);
}

#[test]
fn a_gateway_that_initiates_to_all_its_peers_at_once_reaches_them_all() {
    let _exclusive = exclusive_cpus();
    let (network, mut crowd) = with_crowd(true);
    let text = network.ours.to_toml();
    let text = text.replace("[[peer]]", "[[peer]]\npersistent_keepalive = 25");
    let name = &network.ours.name;
    let file = (name.write_config(&(text + &network.setup.dataplane.to_toml()))).unwrap();
    let gateway = network.launch(vec![binary().into(), "up".into(), file.into()]);
    let attendance = crowd.answer(LIMIT).unwrap();
    assert_eq!(attendance.arrived, PEERS, "{attendance:?}");
    assert!(gateway.status().unwrap().handshakes.completed >= PEERS as u64);
}

#[test]
fn one_peer_too_many_is_refused_before_any_is_added() {
    let _exclusive = exclusive_cpus();
    let (network, mut gateway) = Setup::FAST.connect();
    let mut stream = UnixStream::connect(network.ours.name.uapi_socket()).unwrap();
    stream.set_read_timeout(Some(LIMIT)).unwrap();
    let mut request = BufWriter::new(&stream);
    writeln!(request, "set=1").unwrap();
    // With the existing peer, these are one too many.
    (0..limits::PEERS).for_each(|number| writeln!(request, "public_key={number:064x}").unwrap());
    writeln!(request).unwrap();
    drop(request);
    stream.shutdown(Shutdown::Write).unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();

    assert_eq!(
        answer,
        format!("errno=-{}\n\n", Errno::NOSPC.raw_os_error())
    );
    assert_eq!(gateway.status().unwrap().peers.len(), 1);
    network.outbound(Family::V4).carry(b"as before").unwrap();
    let log = gateway.terminate().unwrap().stderr;
    assert!(log.contains("can have at most 1048576 peers"), "{log}");
}
