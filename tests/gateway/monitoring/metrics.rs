//! Scrapes of a running gateway, on loopback in its namespace.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use tightwire_tests::firewall::{ask, chain, load};
use tightwire_tests::network::Family;
use tightwire_tests::rig::{Network, Setup};
use tightwire_tests::{TIMEOUT, wait_for};

use super::UNESCAPED_PEER;
use super::promtool::{promtool, read};

const ADDRESS: &str = "127.0.0.1:9586";

fn setup() -> Setup {
    let mut setup = Setup::FAST;
    setup.dataplane.options = &["[metrics]", "listen = \"127.0.0.1:9586\"", UNESCAPED_PEER];
    setup
}

fn connect(network: &Network) -> TcpStream {
    let connect = || Ok(TcpStream::connect(ADDRESS)?);
    network.near.gateway.enter(connect).unwrap()
}

/// Scrapes until a page satisfies `is_ready`. A page may be cached for a second.
fn scrape(network: &Network, is_ready: impl Fn(&str) -> bool) -> String {
    let page = wait_for("the metrics", || {
        let (mut stream, mut answer) = (connect(network), String::new());
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: gateway\r\n\r\n")?;
        stream.read_to_string(&mut answer)?;
        let (head, page) = answer.split_once("\r\n\r\n").unwrap_or_default();
        Ok((head.starts_with("HTTP/1.1 200") && is_ready(page)).then(|| page.to_owned()))
    });
    page.unwrap()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let is_metric = |word: &&str| word.starts_with("tightwire_") || word.starts_with("wireguard_");
    words(text).filter(is_metric).collect()
}

#[test]
fn a_scrape_agrees_with_show_and_passes_promtool() {
    let (network, gateway) = setup().connect();
    let _stalled = connect(&network);
    network.outbound(Family::V4).carry(&[0; 1000]).unwrap();
    let page = scrape(&network, |page| {
        let status = gateway.status().unwrap();
        let (name, peer) = (&status.name, &status.peers[0]);
        let (key, prefixes) = (&peer.public_key, peer.allowed_ips.join(","));
        let labels =
            format!(r#"{{interface="{name}",public_key="{key}",allowed_ips="{prefixes}"}}"#);
        let fast = format!(r#"{{interface="{name}",path="fast",direction="encrypted"}}"#);
        let expected = [
            ("wireguard_sent_bytes_total", &labels, peer.tx_bytes),
            ("wireguard_received_bytes_total", &labels, peer.rx_bytes),
            (
                "wireguard_latest_handshake_seconds",
                &labels,
                peer.latest_handshake,
            ),
            (
                "tightwire_packets_total",
                &fast,
                status.packets.fast.encrypted,
            ),
        ];
        expected.iter().all(|&(metric, labels, value)| {
            value > 0 && page.contains(&format!("\n{metric}{labels} {value}\n"))
        })
    });
    let name = r#"friendly_name="a\"} 1\nb\\ \\u{1b}[2J"} 0"#;
    assert!(page.contains(name), "{page}");
    assert_eq!(promtool(&["check", "metrics"], &page), "");
}

#[test]
fn a_scrape_has_the_rule_that_keeps_traffic_slow() {
    let (network, _gateway) = setup().connect();
    let rules = "counter; limit rate over 100000/second drop";
    load(
        &network,
        &chain("inet", "between", "filter hook forward", rules),
    );
    let (name, pipe) = (&network.ours.name, network.outbound(Family::V4));
    let series = [
        format!(r#"tightwire_offload_kernel_packets_total{{interface="{name}",reason="rule"}} "#),
        format!(
            r#"tightwire_offload_rule_packets_total{{interface="{name}",program="nft",family="inet",table="test",chain="between",position="2"}} "#
        ),
        "\ntightwire_offload_flows ".into(),
    ];
    let page = scrape(&network, |page| {
        ask(&pipe, pipe.sink.local_addr().unwrap());
        let is_above_zero = |series| {
            page.split_once(series)
                .is_some_and(|it| !it.1.starts_with('0'))
        };
        series.iter().map(String::as_str).all(is_above_zero)
    });
    assert_eq!(promtool(&["check", "metrics"], &page), "");
}

#[test]
fn the_dashboard_the_alerts_and_the_manual_use_what_is_exported() {
    let network = setup().network();
    let _gateway = network.start();
    let page = scrape(&network, |_| true);
    let exported = metric_names(&page);
    assert_eq!(metric_names(&read("docs/reference/metrics.md")), exported);
    for file in ["monitoring/grafana.json", "monitoring/alerts.yml"] {
        let text = read(file).replace("\\\"", "\"");
        assert!(metric_names(&text).is_subset(&exported), "{file}");
        for label in ["cause", "path", "reason"] {
            let text = text.replace("=~", "=");
            let start = format!("{label}=\"");
            let matchers = text.split(&start).skip(1);
            for value in matchers.flat_map(|rest| rest.split('"').next().unwrap().split('|')) {
                assert!(page.contains(&format!("{start}{value}\"")), "{value}");
            }
        }
    }
}

#[test]
fn the_tunnels_of_a_process_share_a_page_until_one_goes_down() {
    let network = setup().network();
    let (second, _site, _stock) = network.add_second_tunnel();
    let _gateway = network.start_with(&[network.ours.clone(), second.clone()]);
    let has = |page: &str, name| page.contains(&format!("tightwire_peers{{interface=\"{name}\"}}"));
    let (first_name, second_name) = (network.ours.name.as_str(), second.name.as_str());
    let page = scrape(&network, |page| {
        has(page, first_name) && has(page, second_name)
    });
    promtool(&["check", "metrics"], &page);
    // promtool lets a repeated series pass, and Prometheus does not.
    let series = Vec::from_iter(page.lines().map(|line| line.rsplit_once(' ').unwrap().0));
    assert_eq!(BTreeSet::from_iter(&series).len(), series.len(), "{page}");
    network.down(&network.ours);
    scrape(&network, |page| {
        !has(page, first_name) && has(page, second_name)
    });
}

#[test]
fn an_address_in_use_refuses_the_start() {
    let network = setup().network();
    let bind = || Ok(TcpListener::bind(ADDRESS)?);
    let _other = network.near.gateway.enter(bind).unwrap();
    let refusal = network.refusal();
    assert!(refusal.contains(ADDRESS), "{refusal}");
    assert!(refusal.contains("`listen` under [metrics]"), "{refusal}");
}
