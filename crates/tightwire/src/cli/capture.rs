//! `capture`.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pcap_file::DataLink;
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use signal_hook::consts::{SIGINT, SIGTERM};
use tightwire_sys::Context;

use crate::Failure;
use crate::api::capture::{Filter, Record};
use crate::api::control_socket::{self, Verb};
use crate::cli::args;
use crate::cli::terminal::{self, escape};

/// pcapng's flags for a packet's direction.
const INBOUND: u32 = 1;
const OUTBOUND: u32 = 2;

#[derive(clap::Args)]
pub struct Options {
    /// The tunnel
    #[arg(value_parser = args::tunnel_name)]
    name: String,
    /// Write to this file [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    write: Option<PathBuf>,
    /// Stop after so many packets
    #[arg(long, short, value_name = "N")]
    count: Option<u64>,
    /// Words that must all match, as in `plain tcp port 443 not host 192.0.2.1`
    filter: Vec<String>,
}

#[derive(Default)]
struct Tally {
    captured: u64,
    missed: u64,
}

pub fn capture(options: Options) -> Result<(), Failure> {
    let filter = Filter::parse(&options.filter.join(" ")).unwrap_or_else(|it| args::misuse(it));
    let (name, file) = (&options.name, options.write.as_deref());
    let file = file.filter(|&file| file != Path::new("-"));
    if file.is_none() && io::stdout().is_terminal() {
        args::misuse("pcapng is not for a terminal; add `--write FILE`, or `| tshark -r -`");
    }
    let is_stopping = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // The second one is for a reader that has stalled.
        signal_hook::flag::register_conditional_shutdown(signal, 1, Arc::clone(&is_stopping))
            .and_then(|_| signal_hook::flag::register(signal, Arc::clone(&is_stopping)))
            .to("catch signals")?;
    }
    let records = control_socket::subscribe(name, Verb::Capture(filter))?;
    let out = open(file)?;
    terminal::remark(format_args!("capturing on {name}"));

    let mut tally = Tally::default();
    let is_done = |tally: &Tally| {
        is_stopping.load(Ordering::Relaxed) || options.count.is_some_and(|it| tally.captured >= it)
    };
    let outcome = copy(name, records, out, &mut tally, is_done);
    let Tally { captured, missed } = tally;
    terminal::remark(format_args!("{captured} packets captured, {missed} missed"));
    match outcome {
        // The reader has all that it wants.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => Ok(outcome.to("write the capture")?),
    }
}

/// The file holds plaintext, so a new one is for its owner alone.
fn open(file: Option<&Path>) -> Result<Box<dyn Write>, Failure> {
    let Some(path) = file else {
        return Ok(Box::new(io::stdout()));
    };
    let mut options = File::options();
    let opened = options
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(path);
    let opened = opened.map_err(|os| {
        let cause = format_args!("cannot write {}: {os}", escape(&path.to_string_lossy()));
        Failure::new(
            cause,
            "give `--write` a path in a directory that you may write to",
        )
    })?;
    Ok(Box::new(opened))
}

/// Also ends with the tunnel.
fn copy(
    name: &str,
    mut records: impl Read,
    out: impl Write,
    tally: &mut Tally,
    is_done: impl Fn(&Tally) -> bool,
) -> io::Result<()> {
    // Blocks go through memory, so that an error of `out` keeps its kind.
    let mut blocks = PcapNgWriter::new(Vec::new()).map_err(io::Error::other)?;
    let mut out = BufWriter::new(out);
    for kind in ["plain", "encrypted"] {
        let written = blocks.write_pcapng_block(interface(format!("{name} {kind}")));
        written.map_err(io::Error::other)?;
    }
    while !is_done(tally)
        && let Ok(record) = Record::read(&mut records)
    {
        tally.missed = record.missed;
        if !record.packet.is_empty() {
            (blocks.write_pcapng_block(packet(&record))).map_err(io::Error::other)?;
            tally.captured += 1;
        }
        out.write_all(blocks.get_mut().drain(..).as_slice())?;
        if record.packet.is_empty() {
            out.flush()?;
        }
    }
    out.write_all(blocks.get_ref())?;
    out.flush()
}

fn interface(name: String) -> InterfaceDescriptionBlock<'static> {
    InterfaceDescriptionBlock {
        // tcpdump refuses a file with two interfaces of bare IP packets.
        linktype: DataLink::LINUX_SLL,
        snaplen: 0,
        options: vec![
            InterfaceDescriptionOption::IfName(name.into()),
            InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
        ],
    }
}

fn packet(record: &Record) -> EnhancedPacketBlock<'static> {
    let direction = if record.is_inbound { INBOUND } else { OUTBOUND };
    let mut options = vec![EnhancedPacketOption::Flags(direction)];
    if record.is_stray {
        let comment = CommonOption::Comment("dropped: source_not_allowed".into());
        options.push(EnhancedPacketOption::Common(comment));
    }
    let kind: u16 = if record.is_inbound { 0 } else { 4 };
    let ether_type = if record.packet[0] >> 4 == 4 {
        0x0800
    } else {
        0x86dd
    };
    // To this host or from it, on a device without link-layer addresses.
    let cooked = [kind, 0xfffe, 0, 0, 0, 0, 0, ether_type].map(u16::to_be_bytes);
    let data = [cooked.as_flattened(), &record.packet].concat();
    EnhancedPacketBlock {
        interface_id: record.is_sealed.into(),
        timestamp: record.at,
        original_len: data.len() as u32,
        data: data.into(),
        options,
    }
}
