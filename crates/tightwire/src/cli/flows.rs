//! `flows`: lists the offloaded connections of running tunnels.

use std::cmp::Reverse;
use std::io::{self, Write};

use crate::Failure;
use crate::api::control_socket::{self, Request};
use crate::api::flows::{self, Direction, Flow, Protocol};
use crate::cli::{columns, terminal};
use crate::text::{escape, size};

const COLUMNS: usize = 10;
const HEADINGS: [&str; COLUMNS] = [
    "tunnel",
    "flow",
    "source",
    "destination",
    "in",
    "out",
    "packets",
    "bytes",
    "path",
    "translation",
];
const NUMERIC: [&str; 2] = ["packets", "bytes"];

/// One tunnel that fails to answer does not hide the others.
pub fn run(name: Option<String>, json: bool) -> Result<(), Failure> {
    let names = match &name {
        Some(name) => vec![name.clone()],
        None => control_socket::names()?,
    };
    let (mut all, mut outcome) = (None::<Vec<Flow>>, Ok(()));
    for tunnel in names {
        match fetch(&tunnel) {
            Ok(Some(mut flows)) => {
                // Both tunnels report a flow between them, but the list of all has it once.
                flows.retain(|it| name.is_some() || *it.tunnel == tunnel);
                match &mut all {
                    Some(all) => all.extend(flows),
                    None => all = Some(flows),
                }
            }
            Ok(None) => {}
            Err(failure) => outcome = outcome.and(Err(failure)),
        }
    }
    let Some(all) = all else {
        let not_running = |name: String| control_socket::not_running(&name);
        return outcome.and(Err(
            name.map_or_else(control_socket::none_running, not_running)
        ));
    };
    let sorted = heaviest_first(&all);
    if json {
        terminal::print_long(|out| write_json(out, &sorted))?;
    } else if sorted.is_empty() {
        terminal::remark("no flow is offloaded; `tightwire show` tells which path traffic takes");
    } else {
        terminal::print_long(|out| write_table(out, &sorted))?;
    }
    outcome
}

/// Reads everything before anything is printed, since the gateway does not wait for a pager.
fn fetch(name: &str) -> Result<Option<Vec<Flow>>, Failure> {
    let Some((count, lines)) = control_socket::send(name, &Request::Flows)? else {
        return Ok(None);
    };
    flows::read(lines, count).map(Some).map_err(|error| {
        let cause = format_args!("cannot read the flows of {name}: {error}");
        Failure::new(cause, "check that the gateway still runs, and try again")
    })
}

fn heaviest_first(flows: &[Flow]) -> Vec<&Flow> {
    let mut sorted = Vec::from_iter(flows);
    sorted.sort_by_cached_key(|it| Reverse(it.original.bytes.saturating_add(it.reply.bytes)));
    sorted
}

/// Each flow has one line, so that `grep` works on the list too.
fn write_json(out: &mut dyn Write, flows: &[&Flow]) -> io::Result<()> {
    let mut line = Vec::new();
    out.write_all(b"[")?;
    for (index, flow) in flows.iter().enumerate() {
        line.clear();
        line.extend(if index == 0 { "\n  " } else { ",\n  " }.bytes());
        serde_json::to_writer(&mut line, flow)?;
        out.write_all(&line)?;
    }
    out.write_all(if flows.is_empty() { b"]\n" } else { b"\n]\n" })
}

fn write_table(out: &mut dyn Write, flows: &[&Flow]) -> io::Result<()> {
    let rows = || flows.iter().flat_map(|flow| rows_of(flow));
    columns::write(out, HEADINGS, &NUMERIC, rows)
}

fn rows_of(flow: &Flow) -> [[String; COLUMNS]; 2] {
    let kind = match flow.protocol {
        _ if flow.outer => "outer",
        Protocol::Tcp => "tcp",
        Protocol::Udp => "udp",
    };
    [
        row(&flow.tunnel, kind, &flow.original),
        row("", "reply", &flow.reply),
    ]
}

fn row(tunnel: &str, kind: &str, direction: &Direction) -> [String; COLUMNS] {
    let device = |name: &Option<Box<str>>| escape(name.as_deref().unwrap_or("-"));
    let path = match &direction.reason {
        _ if direction.fast => "fast".into(),
        Some(reason) => format!("kernel ({})", escape(reason)),
        None => "kernel".into(),
    };
    [
        escape(tunnel),
        kind.into(),
        direction.source.to_string(),
        direction.destination.to_string(),
        device(&direction.input),
        device(&direction.output),
        direction.packets.to_string(),
        size(direction.bytes),
        path,
        translation(direction),
    ]
}

fn translation(direction: &Direction) -> String {
    let (source, destination) = (
        direction.translated_source,
        direction.translated_destination,
    );
    match (
        source == direction.source,
        destination == direction.destination,
    ) {
        (true, true) => "-".into(),
        (false, true) => format!("from {source}"),
        (true, false) => format!("to {destination}"),
        (false, false) => format!("from {source} to {destination}"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// A client's masqueraded download, and the outer flow that carries it.
    fn sample() -> Value {
        let (client, server, gateway) = ("10.0.0.2:5000", "203.0.113.9:443", "192.0.2.1:5000");
        let (peer, port) = ("[2001:db8::7]:40000", "[2001:db8::1]:51820");
        json!([
            {"tunnel": "wg0", "protocol": "udp", "outer": true,
             "original": {"source": peer, "destination": port, "translated_source": peer, "translated_destination": port,
                "input": "wan0", "output": null, "fast": true, "reason": null, "packets": 3, "bytes": 300},
             "reply": {"source": port, "destination": peer, "translated_source": port, "translated_destination": peer,
                "input": null, "output": "a\u{1b}[2J", "fast": false, "reason": "rule", "packets": 0, "bytes": 0}},
            {"tunnel": "wg0", "protocol": "tcp", "outer": false,
             "original": {"source": client, "destination": server, "translated_source": gateway, "translated_destination": server,
                "input": "wg0", "output": "wan0", "fast": true, "reason": null, "packets": 2, "bytes": 104},
             "reply": {"source": server, "destination": gateway, "translated_source": server, "translated_destination": client,
                "input": "wan0", "output": "wg0", "fast": true, "reason": null, "packets": 1108, "bytes": 3 << 19}},
        ])
    }

    fn printed(write: fn(&mut dyn Write, &[&Flow]) -> io::Result<()>, flows: &[&Flow]) -> String {
        let mut text = Vec::new();
        write(&mut text, flows).unwrap();
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn the_table_has_the_heaviest_flow_first_and_names_stay_text() {
        let expected = r"
tunnel  flow   source               destination          in    out         packets     bytes  path           translation
wg0     tcp    10.0.0.2:5000        203.0.113.9:443      wg0   wan0              2     104 B  fast           from 192.0.2.1:5000
        reply  203.0.113.9:443      192.0.2.1:5000       wan0  wg0            1108  1.50 MiB  fast           to 10.0.0.2:5000
wg0     outer  [2001:db8::7]:40000  [2001:db8::1]:51820  wan0  -                 3     300 B  fast           -
        reply  [2001:db8::1]:51820  [2001:db8::7]:40000  -     a\u{1b}[2J        0       0 B  kernel (rule)  -
";
        let flows: Vec<Flow> = from_value(sample()).unwrap();
        let found = printed(write_table, &heaviest_first(&flows));
        assert!(found == expected[1..], "{found}");
    }

    #[test]
    fn the_json_is_a_list_of_any_length() {
        let flows: Vec<Flow> = from_value(sample()).unwrap();
        for count in 0..=flows.len() {
            let text = printed(write_json, &Vec::from_iter(&flows[..count]));
            let listed: Vec<Value> = serde_json::from_str(&text).unwrap();
            assert_eq!(listed, sample().as_array().unwrap()[..count]);
        }
    }

    #[test]
    fn a_list_that_is_cut_anywhere_is_refused() {
        let (flows, mut sent): (Vec<Flow>, _) = (from_value(sample()).unwrap(), Vec::new());
        flows::write(&mut sent, flows.clone()).unwrap();
        assert_eq!(flows::read(&sent[..], 2).unwrap(), flows);
        for length in 0..sent.len() - 1 {
            assert!(flows::read(&sent[..length], 2).is_err(), "{length}");
        }
    }
}
