//! `top` against a running gateway.

use std::fs;
use std::os::unix::process::ExitStatusExt;

use rustix::process::Signal;
use tightwire_tests::network::{Family, Namespace};
use tightwire_tests::overload::while_stopped;
use tightwire_tests::rig::{Network, Setup, run};
use tightwire_tests::terminal::Terminal;
use tightwire_tests::{Gateway, TunnelName, binary, wait_for, wait_until};

use super::UNESCAPED_PEER;

const ESCAPED_NAME: &str = r#"a"} 1\nb\ \u{1b}[2J"#;

fn watch(network: &Network) -> Terminal {
    let name = network.ours.name.as_str();
    let mut terminal = Terminal::run_top(&network.near.gateway, &[name], (100, 30));
    terminal.wait_for("Peers");
    terminal
}

fn connect(mut setup: Setup) -> (Network, Gateway) {
    setup.dataplane.options = &[UNESCAPED_PEER];
    setup.connect()
}

/// Whether packets are being encrypted, and all of them on the fast path.
fn shows_fast_traffic(text: &str) -> bool {
    let rest = text.split_once("encrypt ").unwrap_or_default().1;
    let row = rest.split(['\n', '│']).next().unwrap();
    row.trim_end().ends_with(" 0  100%") && !row.trim_start().starts_with('0')
}

#[test]
fn the_screen_follows_traffic_keys_its_size_and_the_gateway() {
    let (network, mut gateway) = connect(Setup::FAST);
    let (mut terminal, pipe) = (watch(&network), network.outbound(Family::V4));
    terminal.wait_for(ESCAPED_NAME);
    let sees_traffic = |screen: &str| {
        pipe.send(b"traffic").unwrap();
        shows_fast_traffic(screen)
    };
    terminal.wait_until("traffic", sees_traffic);
    terminal.press("s");
    terminal.wait_for("Peers by peer");

    terminal.resize((50, 12));
    terminal.wait_until("peers alone", |screen| {
        screen.contains("q quit") && screen.contains("Peers") && !screen.contains("Traffic")
    });
    terminal.resize((100, 30));
    terminal.wait_for("Threads");

    while_stopped(&mut gateway, |_| {
        terminal.press("r");
        terminal.wait_for("reversed");
        terminal.wait_for("no news for");
    });
    gateway.terminate().unwrap();
    terminal.wait_for("no tunnel named");
    gateway.restart().unwrap();
    terminal.wait_until("traffic again", sees_traffic);
}

#[test]
fn the_terminal_is_restored_however_top_ends() {
    let (network, _gateway) = connect(Setup::KERNEL);
    for key in ["q", "\x1b", "\x03"] {
        let mut terminal = watch(&network);
        assert!(!terminal.is_restored());
        terminal.press(key);
        terminal.top.finish().unwrap().success().unwrap();
        assert!(terminal.is_restored(), "{key:?}");
    }
    for signal in [Signal::TERM, Signal::INT, Signal::HUP] {
        let mut terminal = watch(&network);
        let status = terminal.top.stop(signal).unwrap().status;
        assert_eq!(status.signal(), Some(signal.as_raw()));
        assert!(terminal.is_restored(), "{signal:?}");
    }
    let ended = watch(&network).hang_up();
    assert!(!ended.stderr.contains("panicked"), "{ended:?}");
}

#[test]
fn a_suspended_top_gives_the_terminal_back_and_then_draws_anew() {
    let (network, _gateway) = connect(Setup::KERNEL);
    let mut terminal = watch(&network);
    terminal.press("\x1a");
    let state = format!("cat /proc/{}/status", terminal.top.id());
    let is_stopped = || Ok(run(&network.near.gateway, &state).find("T (stopped)"));
    wait_for("top to stop", is_stopped).unwrap();
    assert!(terminal.is_restored());
    terminal.top.signal(Signal::CONT).unwrap();
    wait_until("top to resume", || terminal.screen().is_alternate);
    terminal.press("s");
    terminal.wait_for("by peer");
    terminal.wait_for("q quit");
}

#[test]
fn without_a_terminal_or_with_once_there_is_one_plain_report() {
    let (network, gateway) = connect(Setup::KERNEL);
    let name = network.ours.name.as_str();
    let piped = gateway.command(&["top", name]).unwrap().success().unwrap();
    let mut terminal = Terminal::run_top(&network.near.gateway, &[name, "--once"], (80, 24));
    terminal.top.finish().unwrap().success().unwrap();
    for text in [piped, terminal.output()] {
        assert!(text.starts_with(name) && !text.contains('\x1b'), "{text}");
        let key = network.theirs.private_key.public_key().to_string();
        assert!(text.contains(&key) && text.contains(ESCAPED_NAME), "{text}");
        // The percentage of load shows that `top` has taken two samples.
        assert!(text.contains('%'), "{text}");
    }
}

#[test]
fn without_a_name_the_arrows_and_the_plain_report_reach_each_tunnel() {
    let network = Setup::KERNEL.network();
    let tunnels = [network.ours.clone(), network.add_second_tunnel().0];
    let _gateway = network.start_with(&tunnels);
    // `top` gets a folder of its own, so that it finds no gateway but this test's.
    let socket = network.ours.name.control_socket();
    let usual = socket.parent().unwrap();
    let own = tempfile::tempdir_in(usual).unwrap();
    for socket in tunnels.iter().map(|tunnel| tunnel.name.control_socket()) {
        fs::hard_link(&socket, own.path().join(socket.file_name().unwrap())).unwrap();
    }
    let script = r#"mount --no-mtab --bind "$0" "$1" && exec "$2" top"#;
    let paths = [own.path(), usual, binary()].map(|path| path.to_str().unwrap());
    let line = [&["unshare", "--mount", "sh", "-c", script][..], &paths].concat();
    let mut names = tunnels.each_ref().map(|tunnel| tunnel.name.as_str());
    names.sort();

    let mut terminal = Terminal::run(&network.near.gateway, &line, (80, 24));
    for place in [0, 1, 0] {
        let screen = terminal.wait_for(&format!("tunnel {} of 2", place + 1));
        assert!(screen.text().starts_with(&format!("{} ", names[place])));
        terminal.press("\x1b[C");
    }
    let piped = network.near.gateway.run(line[0], &line[1..]).unwrap();
    let text = piped.success().unwrap();
    assert!(
        names
            .iter()
            .all(|name| text.contains(&format!("{name}: port")))
    );
}

#[test]
fn a_tunnel_that_does_not_run_is_an_error_before_the_screen_is_taken() {
    let (namespace, name) = (Namespace::new().unwrap(), TunnelName::unique());
    let mut terminal = Terminal::run_top(&namespace, &[name.as_str()], (80, 24));
    let ended = terminal.top.finish().unwrap();
    assert_eq!(ended.status.code(), Some(1));
    assert!(ended.stderr.contains("no tunnel named"), "{ended:?}");
    assert_eq!(terminal.output(), "");
    let misused = namespace.run(binary(), ["top", "../x"]).unwrap();
    assert_eq!(misused.status.code(), Some(2));
}
