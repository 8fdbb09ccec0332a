//! `bench`: measures this machine's cost per packet, and predicts its rates.

use std::fmt::{self, Display};

use serde::Serialize;
use tightwire_crypto::Backend;
use tightwire_io::xdp::timing::time_program;
use tightwire_meter::{
    Design, Direction, Limit, Line, Terms, XDP_PROGRAM_CPU, XDP_PROGRAM_NS, ZERO_COPY_DRIVER_NS,
    clock_rate, cpus, on_first_cpu,
};

use crate::Failure;
use crate::cli::terminal;
use crate::text::list;

/// The lengths of the inner IP packets.
const LENGTHS: [usize; 3] = [48, 576, 1420];
const CORES: [usize; 5] = [1, 2, 4, 8, 16];

/// The field names are JSON keys that users rely on.
#[derive(Serialize)]
struct Report {
    crypto: &'static str,
    cpus: &'static [usize],
    clock_ghz: f64,
    driver_ns: f64,
    /// The cost when encrypting, and when decrypting.
    xdp_program_ns: [f64; 2],
    xdp_program_measured_on: &'static str,
    /// Why the XDP program could not be timed on this machine.
    #[serde(skip)]
    xdp_error: Option<String>,
    terms: Vec<Terms>,
    predictions: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    direction: Direction,
    threading: &'static str,
    traffic: &'static str,
    bytes: usize,
    cores: usize,
    mpps: f64,
    limit: Limit,
}

pub fn run(driver_ns: Option<u32>, json: bool) -> Result<(), Failure> {
    let measured: Result<Vec<_>, _> = Direction::BOTH.map(Terms::measure).into_iter().collect();
    let terms = measured.map_err(|error| {
        let cause = format_args!("cannot measure the data plane: {error:#}");
        Failure::new(cause, "run it again while the machine is less busy")
    })?;
    let driver_ns = driver_ns.map_or(ZERO_COPY_DRIVER_NS, f64::from);
    let (xdp_program_ns, xdp_program_measured_on, xdp_error) = match on_first_cpu(time_program) {
        Ok(measured) => (measured, "this machine", None),
        Err(error) => (XDP_PROGRAM_NS, XDP_PROGRAM_CPU, Some(error.to_string())),
    };
    let rows = terms.iter().zip(xdp_program_ns);
    let report = Report {
        crypto: Backend::best().name(),
        cpus: &cpus()[..cpus().len().min(2)],
        clock_ghz: on_first_cpu(clock_rate),
        driver_ns,
        xdp_program_ns,
        xdp_program_measured_on,
        xdp_error,
        predictions: (rows.flat_map(|(terms, xdp)| predict(terms, driver_ns + xdp))).collect(),
        terms,
    };
    match json {
        true => terminal::print_json(&report),
        false => terminal::print(report),
    }
}

fn predict(terms: &Terms, driver_ns: f64) -> impl Iterator<Item = Row> {
    let cases = Design::ALL
        .into_iter()
        .flat_map(|it| LENGTHS.map(|len| (it, len)));
    let cases = cases.flat_map(|(design, len)| CORES.map(|cores| (design, len, cores)));
    cases.filter_map(move |(design, bytes, cores)| {
        let prediction = terms.predict(design, bytes, cores, driver_ns)?;
        let (threading, traffic) = design.names();
        Some(Row {
            direction: terms.direction,
            threading,
            traffic,
            bytes,
            cores,
            mpps: prediction.mpps,
            limit: prediction.limit,
        })
    })
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (cipher, clock, cpus) = (self.crypto, self.clock_ghz, list(self.cpus));
        writeln!(
            f,
            "Measured in memory, with the {cipher} cipher at {clock:.1} GHz, on CPUs: {cpus}."
        )?;
        self.write_terms(f)?;
        let ([encrypt, decrypt], driver) = (self.xdp_program_ns, self.driver_ns);
        writeln!(
            f,
            "\nThe predictions add {driver} ns for a driver (--driver-ns), and for the XDP program \
             {encrypt} ns to encrypt\nand {decrypt} ns to decrypt, as measured on {}. Both run on the \
             lanes' cores, or on the IRQ core.\nThe predictions know nothing of the NIC's or the \
             memory's limits.",
            self.xdp_program_measured_on
        )?;
        if let Some(error) = &self.xdp_error {
            writeln!(f, "The XDP program was not timed here: {error}")?;
        }
        (Direction::BOTH.into_iter()).try_for_each(|direction| self.write_rates(f, direction))
    }
}

impl Report {
    fn write_terms(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        type Term = (&'static str, fn(&Terms) -> Line);
        let terms: [Term; 6] = [
            ("lane: rings, lookups, counters", |it| it.lane),
            ("batch: cipher, outer headers", |it| it.batch),
            ("more when peers alternate", |it| it.mixing),
            ("lane, with crypto workers", |it| it.lending_lane),
            ("batch, on another core", |it| it.lent_batch),
            ("hand-over between lanes", |it| it.hand_over),
        ];
        let (unit, encrypt, decrypt) = ("ns a packet", "encrypt", "decrypt");
        writeln!(f, "\n{unit:34}{encrypt:>23}{decrypt:>23}")?;
        let has_two_cores = self.terms.iter().all(|it| it.has_two_cores);
        for &(name, term) in &terms[..if has_two_cores { 6 } else { 3 }] {
            write!(f, "{name:34}")?;
            for Line { ns, ns_per_byte } in self.terms.iter().map(term) {
                write!(f, "{ns:10.0} {ns_per_byte:+.3} a byte")?;
            }
            writeln!(f)?;
        }
        if !has_two_cores {
            let note = "With only one core to measure, nothing is predicted for more.";
            return writeln!(f, "{note}");
        }
        write!(f, "{:34}", "two cores over one")?;
        (self.terms.iter()).try_for_each(|it| write!(f, "{:23.2}", 2.0 * it.core_share))?;
        writeln!(f)
    }

    fn write_rates(&self, f: &mut fmt::Formatter<'_>, direction: Direction) -> fmt::Result {
        let title = format!("Predicted Mpps to {direction}, and limit");
        write!(f, "\n{title:40}")?;
        (CORES.iter()).try_for_each(|cores| write!(f, "{:>13}", format!("cores: {cores}")))?;
        let rows = self
            .predictions
            .chunk_by(|a, b| a.cores < b.cores && a.bytes == b.bytes);
        for rows in rows.filter(|rows| rows[0].direction == direction) {
            let name = format!("{}, {}", rows[0].threading, rows[0].traffic);
            write!(f, "\n{name:33}{:5} B", rows[0].bytes)?;
            let absent = CORES.iter().take_while(|&&it| it < rows[0].cores).count();
            write!(f, "{:1$}", "", 13 * absent)?;
            for Row { mpps, limit, .. } in rows {
                write!(f, "{mpps:6.1} {:>6}", limit.name())?;
            }
        }
        writeln!(f)
    }
}
