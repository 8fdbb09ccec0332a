//! Makes docs/images/top.svg from the screen of a real `top`, on a hub with TCP to three sites.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use tightwire_tests::network::{Family, Nic};
use tightwire_tests::rig::{Setup, exclusive_cpus, ip};
use tightwire_tests::terminal::{Pen, Screen, Terminal};
use tightwire_tests::traffic::{Pipe, transfer};
use tightwire_tests::{Stock, binary, in_repository, wait_for};

const NAME: &str = "example-hub";
const PEERS: [&str; 3] = ["lisbon", "oslo", "zürich"];
const SIZE: (usize, usize) = (110, 21);
const TRAFFIC: Duration = Duration::from_secs(8);

/// The size of a character cell, in pixels.
const CELL: (usize, usize) = (9, 18);
const MARGIN: usize = 14;
/// The first colours of a terminal's palette.
const PALETTE: [&str; 7] = [
    "#484f58", "#ff7b72", "#3fb950", "#d29922", "#58a6ff", "#bc8cff", "#39c5cf",
];

#[test]
fn top_shows_a_hub_under_traffic() {
    let (_exclusive, draws) = (
        exclusive_cpus(),
        std::env::var_os("TIGHTWIRE_DRAW").is_some(),
    );
    let mut setup = Setup::FAST.on(Nic::Usual { queues: 2 });
    setup.dataplane.options = &["lanes = 2"];
    let network = setup.network();
    let (namespace, mut hub) = (&network.near.gateway, network.ours.clone());
    let others = [2, 3].map(|number| {
        let (site, theirs) = network.add_peer_site(number, &mut hub, Family::V4);
        (Stock::usual(&site.gateway, &theirs).unwrap(), site)
    });
    let name = if draws { NAME } else { hub.name.as_str() };
    let mut text = hub.to_toml().replace(hub.name.as_str(), name) + &setup.dataplane.to_toml();
    for (peer, label) in hub.peers.iter().zip(PEERS) {
        let key = format!("public_key = \"{}\"", peer.public_key);
        text = text.replace(&key, &format!("name = \"{label}\"\n{key}"));
    }
    let mut up = Command::new(binary());
    up.arg("up").arg(hub.name.write_config(&text).unwrap());
    let mut gateway = namespace.spawn(up).unwrap();
    let show = || Ok(namespace.run(binary(), ["show", name])?.success().ok());
    wait_for("the gateway", show).unwrap();
    gateway.ensure_running().unwrap();

    let near = network.near.host(Family::V4);
    let far = [&network.far, &others[0].1, &others[1].1].map(|site| site.host(Family::V4));
    for host in &far {
        Pipe::open(&near, host).unwrap().carry(b"hello").unwrap();
    }
    // A route into the tunnel that no peer covers fills the table of drops.
    ip(namespace, &format!("route add 10.99.0.0/24 dev {name}"));
    let astray = near.udp_socket().unwrap();
    (0..12).for_each(|_| _ = astray.send_to(b"astray", "10.99.0.1:9").unwrap());

    let (mut terminal, start) = (Terminal::run_top(namespace, &[name], SIZE), Instant::now());
    let screen = thread::scope(|scope| {
        for (from, to) in [(&near, &far[0]), (&near, &far[1]), (&far[2], &near)] {
            scope.spawn(move || transfer(from, to, |_| start.elapsed() < TRAFFIC).unwrap());
        }
        terminal.wait_until("steady traffic", |_| start.elapsed() > TRAFFIC.mul_f32(0.7))
    });
    namespace.run(binary(), ["down", name]).unwrap();
    let picture = svg(&screen);
    assert!(
        PEERS
            .iter()
            .chain(&["no_peer", "lane-1"])
            .all(|word| picture.contains(word)),
        "{picture}"
    );
    if draws {
        fs::write(in_repository("docs/images/top.svg"), picture).unwrap();
    }
}

fn svg(screen: &Screen) -> String {
    let (width, height) = (SIZE.0 * CELL.0 + 2 * MARGIN, SIZE.1 * CELL.1 + 2 * MARGIN);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         viewBox='0 0 {width} {height}' font-size='15' \
         font-family='DejaVu Sans Mono,Menlo,Consolas,monospace'>\n\
         <title>tightwire top</title>\n<rect width='100%' height='100%' rx='8' fill='#0d1117'/>\n"
    );
    for (row, cells) in screen.rows.iter().enumerate() {
        let (mut x, y) = (MARGIN, MARGIN + row * CELL.1);
        let is_word = |c| !" ─│┌┐└┘█".contains(c);
        for run in cells.chunk_by(|a, b| a == b || a.1 == b.1 && is_word(a.0) && is_word(b.0)) {
            let text = String::from_iter(run.iter().map(|cell| cell.0));
            for part in text.split_inclusive('│') {
                let width = part.chars().count() * CELL.0;
                svg += &element(part, run[0].1, x, y, width);
                x += width;
            }
        }
        svg.push('\n');
    }
    svg + "</svg>\n"
}

/// Draws lines and bars as shapes, and positions each word, so that no font breaks the grid.
fn element(text: &str, pen: Pen, x: usize, y: usize, width: usize) -> String {
    let plain = if pen.is_dim { "#7d8590" } else { "#e6edf3" };
    let colour = pen.colour.map_or(plain, |colour| PALETTE[colour]);
    let (right, bottom) = (x + width, y + CELL.1);
    let (centre, middle) = (x + CELL.0 / 2, y + CELL.1 / 2);
    let line = |d: String| format!("<path d='{d}' fill='none' stroke='{colour}'/>");
    match text.chars().next().unwrap() {
        ' ' => String::new(),
        '─' => line(format!("M{x} {middle}H{right}")),
        '│' => line(format!("M{centre} {y}V{bottom}")),
        '┌' => line(format!("M{centre} {bottom}V{middle}H{right}")),
        '┐' => line(format!("M{centre} {bottom}V{middle}H{x}")),
        '└' => line(format!("M{centre} {y}V{middle}H{right}")),
        '┘' => line(format!("M{centre} {y}V{middle}H{x}")),
        '█' => format!("<path d='M{x} {}H{right}v14H{x}z' fill='{colour}'/>", y + 2),
        _ => {
            let weight = if pen.is_bold { "bold" } else { "normal" };
            let (text, y) = (text.replace('&', "&amp;").replace('<', "&lt;"), y + 14);
            format!("<text x='{x}' y='{y}' fill='{colour}' font-weight='{weight}'>{text}</text>")
        }
    }
}
