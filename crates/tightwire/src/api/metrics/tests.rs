use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Instant;

use tightwire_testbed::{TIMEOUT, wait_for};

use super::families::render;
use super::*;

const GET: &str = "GET /metrics HTTP/1.1\r\nHost: gateway\r\n\r\n";

fn serve(
    statuses: impl Fn() -> Result<Vec<Status>, Failure> + Send + Sync + 'static,
) -> SocketAddr {
    serve_with(statuses, Ok(true))
}

fn serve_with(
    statuses: impl Fn() -> Result<Vec<Status>, Failure> + Send + Sync + 'static,
    is_ready: Result<bool, Failure>,
) -> SocketAddr {
    let listener = Listener::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = listener.0.local_addr().unwrap();
    listener.serve(statuses, move || is_ready.clone()).unwrap();
    address
}

fn serve_sample() -> SocketAddr {
    serve(|| Ok(vec![sample::status("tw0")]))
}

fn send(address: SocketAddr, request: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

fn read(mut stream: &TcpStream) -> String {
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

fn ask(address: SocketAddr, request: &str) -> String {
    read(&send(address, request))
}

#[track_caller]
fn assert_has(text: &str, lines: &str) {
    for line in lines.lines().map(str::trim) {
        let count = text.lines().filter(|&found| found == line).count();
        assert_eq!(count, 1, "{line}\n{text}");
    }
}

#[test]
fn peers_have_the_names_types_and_labels_of_the_exporter() {
    let mut status = sample::status("tw0");
    (status.peers[1].name, status.peers[1].allowed_ips) = (None, Vec::new());
    assert_has(
        &render(&[status]),
        r#"# TYPE wireguard_sent_bytes_total counter
        # TYPE wireguard_received_bytes_total counter
        # TYPE wireguard_latest_handshake_seconds gauge
        wireguard_sent_bytes_total{interface="tw0",public_key="key0=",allowed_ips="10.0.0.0/32,fd00::/64",friendly_name="site-0"} 200
        wireguard_received_bytes_total{interface="tw0",public_key="key1=",allowed_ips="(none)"} 101
        wireguard_latest_handshake_seconds{interface="tw0",public_key="key1=",allowed_ips="(none)"} 1700000000"#,
    );
}

#[test]
fn each_tunnel_has_its_counters_and_those_of_the_process_come_once() {
    let mut second = sample::status("tw1");
    second.peers[0].source_not_allowed = 24;
    (second.multipath, second.standby) = (Some(crate::api::status::Liveness::Dead), true);
    let text = render(&[sample::status("tw0"), second]);
    assert_has(
        &text,
        r#"# TYPE tightwire_drops_total counter
        tightwire_peers{interface="tw1"} 2
        tightwire_multipath_alive{interface="tw1"} 0
        tightwire_standby{interface="tw0"} 0
        tightwire_standby{interface="tw1"} 1
        tightwire_packets_total{interface="tw0",path="fast",direction="encrypted"} 18
        tightwire_packets_total{interface="tw1",path="kernel",direction="decrypted"} 21
        tightwire_drops_total{interface="tw0",cause="bad_tag"} 0
        tightwire_drops_total{interface="tw1",cause="replay"} 23
        tightwire_handshakes_total{interface="tw1",event="completed"} 22
        tightwire_peer_moves_total 1
        tightwire_frames{state="with_drivers"} 15
        tightwire_port_path{port="lan0",path="copy"} 1
        tightwire_port_path{port="lan0",path="kernel"} 0
        tightwire_port_kernel_path_chosen{port="lan0"} 0
        tightwire_port_kernel_path_chosen{port="wan0"} 1
        tightwire_port_tx_drops_total{port="lan0"} 12
        tightwire_queue_rx_packets_total{port="lan0",queue="1"} 9
        tightwire_queue_rx_overflows_total{port="lan0",queue="0"} 10
        tightwire_thread_busy_seconds_total{thread="crypto-1"} 1.5
        tightwire_thread_packets_total{thread="lane"} 2
        tightwire_thread_handed_over_total{thread="lane"} 3
        tightwire_thread_batches_helped_total{thread="lane"} 4"#,
    );
    let refused = |line: &&str| line.starts_with("tightwire_peer_source_not_allowed_total");
    let refused = Vec::from_iter(text.lines().filter(refused));
    assert!(matches!(refused[..], [line] if line.ends_with("site-0\"} 24")));
}

#[test]
fn only_an_active_peer_has_series_for_loss_round_trip_and_silence() {
    let mut status = sample::status("tw0");
    let peer = &mut status.peers[1];
    (peer.name, peer.allowed_ips) = (None, Vec::new());
    (peer.loss, peer.rtt_ms, peer.silent_since) = (sample::loss(1, 10), Some(12.5), Some(7));
    let text = render(&[status]);
    let lines = text
        .lines()
        .filter(|it| it.starts_with("tightwire_peer_") && it.contains('{'));
    let labels = r#"{interface="tw0",public_key="key1=",allowed_ips="(none)"}"#;
    assert_eq!(
        Vec::from_iter(lines.map(|it| it.replace(labels, ""))),
        [
            "tightwire_peer_expected_packets_total 5000",
            "tightwire_peer_received_packets_total 4900",
            "tightwire_peer_silent 1",
            "tightwire_peer_rtt_seconds 0.012500",
        ]
    );
}

#[test]
fn offload_has_its_reasons_and_one_series_for_each_place_of_a_rule() {
    let mut reloaded = sample::offloading("tw1");
    let rules = &mut reloaded.offload.rules;
    rules[0].location.chain = "a\"} 1\n".into();
    rules[1].location = rules[0].location.clone();
    rules[1].location.handle = Some(70);
    assert_has(
        &render(&[sample::offloading("tw0"), reloaded]),
        r#"tightwire_offload_flows 24
        tightwire_offload_flow_limit 262144
        tightwire_offload_unavailable 0
        tightwire_offload_kernel_packets_total{interface="tw0",reason="new_flow"} 25
        tightwire_offload_kernel_packets_total{interface="tw1",reason="table_full"} 0
        tightwire_offload_rule_packets_total{interface="tw0",program="nft",family="inet",table="test",chain="between",position="2"} 60
        tightwire_offload_rule_packets_total{interface="tw0",program="iptables-legacy",family="ip",table="filter",chain="FORWARD",position="1"} 26
        tightwire_offload_rule_packets_total{interface="tw1",program="nft",family="inet",table="test",chain="a\"} 1\n",position="2"} 86"#,
    );
}

#[test]
fn a_name_cannot_leave_its_label_or_steer_a_terminal() {
    let mut status = sample::status("tw0");
    status.peers[0].name = Some("a\"} 1\nb\\ \r\x1b[2J Zürich".into());
    let text = render(&[status]);
    let expected = r#"friendly_name="a\"} 1\nb\\ \\r\\u{1b}[2J Zürich"} 200"#;
    assert!(text.contains(expected), "{text}");
}

#[test]
fn each_kind_of_request_gets_its_status() {
    let address = serve_sample();
    let with = |headers: String| format!("GET /metrics HTTP/1.1\r\n{headers}\r\n");
    let long = "a".repeat(http::MAX_REQUEST_BYTES);
    for (request, status) in [
        (GET, "200"),
        ("GET /metrics?x=1 HTTP/1.0\n\n", "200"),
        ("GET / HTTP/1.1\r\n\r\n", "404"),
        ("GET /metrics/x HTTP/1.1\r\n\r\n", "404"),
        ("PUT /metrics HTTP/1.1\r\nContent-Length: 1\r\n\r\nx", "405"),
        ("\x16\x03\x01", "400"),
        (&with(format!("A: {long}\r\n")), "431"),
        (&with("A: b\r\n".repeat(65)), "431"),
    ] {
        let answer = ask(address, request);
        assert_eq!(&answer[..12], format!("HTTP/1.1 {status}"), "{request:?}");
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        assert!(head.contains(&format!("Content-Length: {}\r\n", body.len())));
    }
    let head = ask(address, &GET.replace("GET", "HEAD"));
    assert_eq!(head + &render(&[sample::status("tw0")]), ask(address, GET));
}

#[test]
fn a_gateway_without_an_answer_is_unavailable() {
    let address = serve(|| Err(Failure::new("a lane is stuck", "wait")));
    let answer = ask(address, GET);
    assert!(answer.starts_with("HTTP/1.1 503") && answer.ends_with("a lane is stuck\n"));
}

#[test]
fn a_starting_gateway_is_alive_but_not_ready_and_a_stuck_one_is_neither() {
    for (is_ready, expected) in [
        (Ok(true), ["200", "200"]),
        (Ok(false), ["200", "503"]),
        (Err(Failure::new("a lane is stuck", "wait")), ["503", "503"]),
    ] {
        let address = serve_with(|| panic!("a probe must not list the peers"), is_ready);
        let answers =
            ["/healthz", "/readyz"].map(|path| ask(address, &GET.replace("/metrics", path)));
        assert_eq!(answers.each_ref().map(|it| &it[9..12]), expected);
    }
}

#[test]
fn a_storm_asks_the_gateway_once_a_second_and_still_sees_change() {
    let calls = Arc::new(AtomicU64::new(0));
    let counter = Arc::clone(&calls);
    let address = serve(move || {
        let call = counter.fetch_add(1, Ordering::Relaxed);
        Ok(vec![sample::status(&format!("call{call}"))])
    });
    let start = Instant::now();
    let has_changed = || Ok(ask(address, GET).contains("call1").then_some(()));
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (0..50).for_each(|_| assert!(ask(address, GET).contains("200 OK"))));
        }
        wait_for("a newer page", has_changed).unwrap();
    });
    assert!(calls.load(Ordering::Relaxed) <= 1 + start.elapsed().as_secs());
}

#[test]
fn silent_clients_make_room_for_one_that_asks() {
    let address = serve_sample();
    let silent = Vec::from_iter((0..MAX_CLIENTS).map(|_| send(address, "GET /met")));
    assert!(ask(address, GET).starts_with("HTTP/1.1 200"));
    assert_eq!(read(&silent[0]), "");
    // The other clients are still connected, so eviction made the room, and not the timeout.
    (&silent[1]).write_all(b"rics HTTP/1.1\r\n\r\n").unwrap();
    assert!(read(&silent[1]).starts_with("HTTP/1.1 200"));
}

#[test]
fn a_client_that_trickles_is_cut_off() {
    let mut stream = send(serve_sample(), "GET /metrics HTTP/1.1\r\nA: ");
    wait_for("the deadline", || Ok(stream.write_all(b"a").err())).unwrap();
}

#[test]
fn a_hundred_thousand_peers_arrive_whole_beside_a_client_that_does_not_read() {
    const PEERS: u32 = 100_000;
    let mut status = sample::status("hub");
    status.peers = (0..PEERS).map(sample::peer).collect();
    // Built beforehand, so that a busy machine does not use up the clients' timeout on it.
    let status = crossbeam::atomic::AtomicCell::new(Some(status));
    let address = serve(move || Ok(Vec::from_iter(status.take())));
    let (_stalled, reader) = (send(address, GET), send(address, GET));
    let answer = read(&reader);
    let series = answer.lines().filter(|line| line.starts_with("wireguard_"));
    assert_eq!(series.count(), 3 * PEERS as usize);
    assert!(answer.ends_with("{thread=\"crypto-1\"} 7\n"));
}

#[test]
fn an_address_that_is_taken_or_foreign_has_its_cure() {
    let cure = |address| Listener::bind(address).err().unwrap().cure.unwrap();
    assert!(cure(serve_sample()).contains("ss -ltnp"));
    let namespace = tightwire_testbed::network::Namespace::new().unwrap();
    let foreign = namespace.enter(|| Ok(cure(([192, 0, 2, 1], 9586).into())));
    assert!(foreign.unwrap().contains("an address of this host"));
}
