use std::time::Duration;

use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;

use super::live::neighbour;
use super::report::Report;
use super::view::View;
use crate::api::metrics::sample;
use crate::api::status::Status;

/// A report over two seconds, taken 42 seconds after the sample's handshakes.
fn report(change: impl FnOnce(&mut Status)) -> Report {
    let (before, mut status) = (sample::status("tw0"), sample::status("tw0"));
    change(&mut status);
    let before = Some((&before, Duration::from_secs(2)));
    Report::new(&status, before, sample::NOW)
}

fn busy(status: &mut Status) {
    status.packets.fast.encrypted += 3_000_000;
    status.packets.kernel.encrypted += 1_000_000;
    status.packets.fast.decrypted += 500;
    status.peers[1].tx_bytes += 2_500_000_000;
    (status.peers[1].loss, status.peers[1].rtt_ms) = (sample::loss(25, 200), Some(31.42));
    status.peers[0].rx_bytes += 1000;
    status.peers[0].silent_since = Some(sample::NOW);
    status.drops.insert("bad_tag".into(), 8);
    status.threads[0].busy_seconds += 0.8;
    status.threads[0].packets += 4_000_500;
    // A load can exceed 100%, since the thread's clock and ours are read at different moments.
    status.threads[1].busy_seconds += 2.1;
    status.ports[0].rx_packets[1] += 4_000_000;
    status.ports[0].rx_overflows[1] += 60;
}

fn screen(view: &mut View, width: u16, height: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| view.draw(frame)).unwrap();
    let rows = (terminal.backend().buffer().content).chunks(width.max(1).into());
    let text = rows.map(|row| String::from_iter(row.iter().map(|cell| cell.symbol())));
    text.map(|line| line.trim_end().to_owned() + "\n").collect()
}

/// Compares with runs of white space collapsed.
#[track_caller]
fn assert_shows(text: &str, words: &str) {
    let squeezed = Vec::from_iter(text.split_whitespace()).join(" ");
    assert!(squeezed.contains(words), "no `{words}` in\n{text}");
}

#[test]
fn everything_fits_a_terminal_of_the_usual_size() {
    let expected = "\
tw0  port 51820, threading pipeline, cipher avx2
┌ Traffic ─────────────────────────────┐┌ Drops ───────────────────────────────┐
│action    bit/s  fast p/s  kernel p/s ││cause                 p/s   total     │
│encrypt  10.0 G    1.50 M       500 k ││lan0 rx_overflows      30      81     │
│decrypt  4.00 k       250           0 ││bad_tag                 4       8     │
│                                      ││replay                  0      23     │
│                                      ││lan0 tx_drops           0      12     │
└──────────────────────────────────────┘└──────────────────────────────────────┘
┌ Threads ─────────────────────────────┐┌ Queues ──────────────────────────────┐
│thread    load                p/s     ││queue   path       p/s  lost/s  reason│
│lane      ████······  40%  2.00 M     ││lan0/0  copy         0       0  -     │
│crypto-1  ██████████ 100%       0     ││lan0/1  copy    2.00 M      30  -     │
│                                      ││wan0    kernel       -       -  -     │
└──────────────────────────────────────┘└──────────────────────────────────────┘
┌ Peers ───────────────────────────────────────────────────────────────────────┐
│peer    address   tx bit/s  rx bit/s  handshake   loss      rtt               │
│site-1  10.0.0.1    10.0 G         0       42 s  12.5%  31.4 ms               │
│site-0  10.0.0.0         0    4.00 k     silent      -        -               │
│                                                                              │
│                                                                              │
│                                                                              │
│                                                                              │
└──────────────────────────────────────────────────────────────────────────────┘
q quit   Tab table   ↑↓ scroll   s sort   r reverse
";
    let found = screen(&mut View::new(Ok(report(busy))), 80, 24);
    assert!(found == expected, "{found}");
}

fn offloading() -> Report {
    let (before, mut status) = (sample::offloading("tw0"), sample::offloading("tw0"));
    busy(&mut status);
    status.offload.rules[0].packets += 900_000;
    let estimates = [("new_flow", 100_025), ("rule", 900_090)];
    (status.offload.kernel_packets).extend(estimates.map(|(it, count)| (it.into(), count)));
    let before = Some((&before, Duration::from_secs(2)));
    Report::new(&status, before, sample::NOW)
}

#[test]
fn under_offload_a_table_has_the_reasons_for_the_kernel_path() {
    let expected = "\
┌ Kernel path, estimated ──────────────────────────────────────────────────────┐
│reason       p/s   total  rule                                                │
│rule       450 k   900 k  all rules together                                  │
│rule       450 k   900 k  `limit` in `nft` chain `inet test between`, handle …│
│new_flow  50.0 k   100 k  -                                                   │
│rule           0      26  `iptables-legacy -t filter -A FORWARD … -j LOG …` (…│
└──────────────────────────────────────────────────────────────────────────────┘
q quit";
    let mut view = View::new(Ok(offloading()));
    let found = screen(&mut view, 80, 24);
    assert!(found.contains(expected), "{found}");
    assert_shows(&found, "cipher avx2, offloaded flows: 24");
    let smallest = screen(&mut view, 76, 20);
    for row in [
        "decrypt 4.00 k",
        "crypto-1",
        "site-1 10.0.0.1 10.0 G",
        "rule 450 k",
    ] {
        assert_shows(&smallest, row);
    }
    assert_shows(&offloading().to_string(), "handle 7 keeps state new_flow");
}

#[test]
fn the_focus_leaves_a_table_that_has_gone() {
    let mut view = View::new(Ok(offloading()));
    view.press(KeyCode::Tab);
    assert_shows(&screen(&mut view, 40, 10), "┌ Kernel path");
    view.report = Ok(report(busy));
    view.press(KeyCode::End);
    assert_shows(&screen(&mut view, 40, 10), "┌ Peers");
}

#[test]
fn the_plain_report_has_every_column_and_no_escapes() {
    let text = report(busy).to_string();
    assert_shows(&text, "encrypt 10.0 G 1.50 M 500 k 75%");
    assert_shows(
        &text,
        "site-1 10.0.0.1 10.0 G 0 42 s 12.5% 31.4 ms 192.0.2.2:51820 0 2.50 G 101 -",
    );
    assert!(!text.contains('\x1b') && !text.contains(" \n"), "{text:?}");
}

#[test]
fn one_status_gives_totals_but_no_rates() {
    let text = Report::new(&sample::status("tw0"), None, 0).to_string();
    assert_shows(&text, "encrypt - - - -");
    assert_shows(&text, "replay - 23");
}

#[test]
fn counters_that_restart_and_peers_that_come_and_go_give_true_rates() {
    let report = report(|status| {
        status.packets.fast.encrypted = 4;
        status.ports[0].rx_packets = vec![2, 9, 6];
        status.peers.remove(0);
        status.peers.push(sample::peer(50));
    });
    let text = report.to_string();
    assert_shows(&text, "encrypt 1.00 k 2 0 100%");
    assert_shows(&text, "lan0/0 copy 1 0 - lan0/1 copy 0 0 - lan0/2 copy 3");
    assert_shows(&text, "site-50 10.0.0.50 1.00 k 600");
    assert_shows(&text, "site-1 10.0.0.1 0 0");
}

#[test]
fn keys_sort_and_scroll_through_many_peers() {
    let many = |status: &mut Status| status.peers = (0..100_000).map(sample::peer).collect();
    let mut view = View::new(Ok(report(many)));
    let mut after = |key, first: &str, position: &str| {
        view.press(key);
        let text = screen(&mut view, 60, 15);
        let first_row = text.lines().nth(3).unwrap();
        assert!(first_row.starts_with(&format!("│{first} ")), "{text}");
        assert_shows(&text, position);
    };
    after(KeyCode::Up, "site-99999", "1-10 of 100000");
    after(KeyCode::PageDown, "site-99989", "11-20 of");
    after(KeyCode::Down, "site-99988", "12-21 of");
    after(KeyCode::End, "site-9", "99991-100000 of");
    after(KeyCode::Up, "site-10", "99990-99999 of");
    after(KeyCode::Char('s'), "site-0", "Peers by peer");
    after(KeyCode::Char('r'), "site-99999", "by peer reversed");
    after(KeyCode::Char('s'), "site-0", "by address ─");
    after(KeyCode::Char('s'), "site-99999", "by tx bit/s ─");
    after(KeyCode::End, "site-9", "99991-100000 of");

    view.report = Ok(report(busy));
    assert_shows(&screen(&mut view, 60, 15), "│site-1 10.0.0.1 10.0 G");
}

#[test]
fn long_tables_share_the_height_and_take_what_others_spare() {
    let with = |queues: usize, peers: u32| {
        let report = report(|status| {
            status.ports[0].rx_packets = vec![0; queues];
            status.peers = (0..peers).map(sample::peer).collect();
        });
        screen(&mut View::new(Ok(report)), 80, 32)
    };
    assert_shows(&with(63, 1), "1-17 of 64");
    assert_shows(&with(1, 500), "1-16 of 500");
    assert_shows(&with(63, 500), "1-11 of 64");
    assert_shows(&with(63, 500), "1-7 of 500");
}

#[test]
fn a_small_terminal_shows_one_table_at_a_time_and_no_size_panics() {
    let mut view = View::new(Ok(report(busy)));
    for title in ["Peers", "Traffic", "Drops", "Threads", "Queues", "Peers"] {
        let text = screen(&mut view, 40, 10);
        assert_shows(&text, &format!("┌ {title} ─"));
        assert_eq!(text.matches('┌').count(), 1);
        for width in [0, 1, 2, 3, 7, 20, 75, 76, 300] {
            for height in [0, 1, 2, 3, 4, 5, 6, 19, 20, 100] {
                screen(&mut view, width, height);
            }
        }
        view.press(KeyCode::Tab);
    }
}

#[test]
fn names_stay_text_and_leave_room_for_the_rates() {
    let report = report(|status| {
        status.peers[0].name = Some("a\x1b[2J\n\u{202e}".into());
        status.peers[1].name = Some("東京".repeat(128));
    });
    assert_shows(&report.to_string(), r"a\u{1b}[2J\n\u{202e} 10.0.0.0 0 0");
    let text = screen(&mut View::new(Ok(report)), 80, 24);
    assert_shows(&text, r"a\u{1b}[2J\n\u{202e} 10.0.0.0 0 0");
    assert_shows(&text, "京 … 10.0.0.1 0 0 42 s");
}

#[test]
fn tunnels_form_a_ring_even_without_the_current_one() {
    let names = ["a", "c", "e"].map(String::from);
    let around = |name| [false, true].map(|next| neighbour(&names, name, next).unwrap().as_str());
    let expected = [["e", "c"], ["a", "c"], ["c", "a"]];
    assert_eq!(["a", "b", "e"].map(around), expected);
    assert_eq!(neighbour(&names[..1], "a", true), None);
}
