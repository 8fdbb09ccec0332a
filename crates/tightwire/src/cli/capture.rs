//! `capture`: writes a running tunnel's packets as pcapng.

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
use crate::api::control_socket::{self, Request};
use crate::cli::{args, terminal};
use crate::text::escape;

/// The direction bits of pcapng's `epb_flags`.
const INBOUND: u32 = 1;
const OUTBOUND: u32 = 2;
/// Values in a Linux cooked capture (SLL) header.
const PACKET_HOST: u16 = 0;
const PACKET_OUTGOING: u16 = 4;
const ARPHRD_NONE: u16 = 0xfffe;

#[derive(clap::Args)]
pub struct Options {
    /// The tunnel
    #[arg(value_parser = args::tunnel_name)]
    name: String,
    /// Write to this file [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    write: Option<PathBuf>,
    /// Stop after this many packets
    #[arg(long, short, value_name = "N")]
    count: Option<u64>,
    /// Terms that must all match, as in `plain tcp port 443 not host 192.0.2.1`
    filter: Vec<String>,
}

#[derive(Default)]
struct Counts {
    captured: u64,
    missed: u64,
}

pub fn run(options: Options) -> Result<(), Failure> {
    let filter = Filter::parse(&options.filter.join(" ")).unwrap_or_else(|it| args::misuse(it));
    let (name, file) = (&options.name, options.write.as_deref());
    let file = file.filter(|&file| file != Path::new("-"));
    if file.is_none() && io::stdout().is_terminal() {
        args::misuse("pcapng is not for a terminal; add `--write FILE`, or `| tshark -r -`");
    }
    let is_stopping = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // A second signal exits at once, in case the output's reader has stalled.
        signal_hook::flag::register_conditional_shutdown(signal, 1, Arc::clone(&is_stopping))
            .and_then(|_| signal_hook::flag::register(signal, Arc::clone(&is_stopping)))
            .to("catch signals")?;
    }
    let records = control_socket::subscribe(name, Request::Capture(filter))?;
    let out = open(file)?;
    terminal::remark(format_args!("capturing on {name}"));

    let mut counts = Counts::default();
    let is_done = |counts: &Counts| {
        is_stopping.load(Ordering::Relaxed) || options.count.is_some_and(|it| counts.captured >= it)
    };
    let outcome = copy(name, records, out, &mut counts, is_done);
    let Counts { captured, missed } = counts;
    terminal::remark(format_args!("{captured} packets captured, {missed} missed"));
    match outcome {
        // The reader has closed the pipe because it has read enough.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => Ok(outcome.to("write the capture")?),
    }
}

/// The capture holds plaintext, so only the owner may read a new file.
fn open(file: Option<&Path>) -> Result<Box<dyn Write>, Failure> {
    let Some(path) = file else {
        return Ok(Box::new(io::stdout()));
    };
    let mut options = File::options();
    options.write(true).create(true).truncate(true).mode(0o600);
    let opened = options.open(path).map_err(|os| {
        let cause = format_args!("cannot write {}: {os}", escape(&path.to_string_lossy()));
        let cure = "give `--write` a path in a directory that you may write to";
        Failure::new(cause, cure)
    })?;
    Ok(Box::new(opened))
}

/// Converts records to pcapng until `is_done`, or until the tunnel stops.
fn copy(
    name: &str,
    mut records: impl Read,
    out: impl Write,
    counts: &mut Counts,
    is_done: impl Fn(&Counts) -> bool,
) -> io::Result<()> {
    // Blocks are built in memory, because the pcapng writer would hide the kind of an I/O error.
    let mut blocks = PcapNgWriter::new(Vec::new()).map_err(io::Error::other)?;
    let mut out = BufWriter::new(out);
    for kind in ["plain", "encrypted"] {
        let written = blocks.write_pcapng_block(interface(format!("{name} {kind}")));
        written.map_err(io::Error::other)?;
    }
    while !is_done(counts)
        && let Ok(record) = Record::read(&mut records)
    {
        counts.missed = record.missed;
        if !record.packet.is_empty() {
            (blocks.write_pcapng_block(packet(&record))).map_err(io::Error::other)?;
            counts.captured += 1;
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
    let (direction, packet_type) = match record.is_inbound {
        true => (INBOUND, PACKET_HOST),
        false => (OUTBOUND, PACKET_OUTGOING),
    };
    let mut options = vec![EnhancedPacketOption::Flags(direction)];
    if record.is_source_not_allowed {
        let comment = CommonOption::Comment("dropped: source_not_allowed".into());
        options.push(EnhancedPacketOption::Common(comment));
    }
    let is_ipv4 = record.packet[0] >> 4 == 4;
    let ether_type = if is_ipv4 { 0x0800 } else { 0x86dd };
    let cooked = [packet_type, ARPHRD_NONE, 0, 0, 0, 0, 0, ether_type].map(u16::to_be_bytes);
    let data = [cooked.as_flattened(), &record.packet].concat();
    EnhancedPacketBlock {
        interface_id: record.is_encrypted.into(),
        timestamp: record.at,
        original_len: data.len() as u32,
        data: data.into(),
        options,
    }
}
