//! Prints results to standard output, and messages to standard error. A closed pipe causes no
//! panic.

use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, Write};

use serde::Serialize;
use tightwire_sys::Context;

use crate::{Failure, log};

pub fn print(text: impl Display) -> Result<(), Failure> {
    printed(write_out(text))
}

/// Prints what exists nowhere else, so a closed pipe is a failure too.
pub fn print_only_copy(text: impl Display) -> Result<(), Failure> {
    Ok(write_out(text).to("write to standard output")?)
}

fn write_out(text: impl Display) -> io::Result<()> {
    // Text that ends in a newline bypasses the line buffer, so no copy of a key stays there.
    let mut out = io::stdout().lock();
    write!(out, "{text}").and_then(|()| out.flush())
}

/// Prints a long result in large writes. It must have no secrets, since the buffer is not wiped.
pub fn print_long(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
    let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    printed(write(&mut out).and_then(|()| out.flush()))
}

fn printed(result: io::Result<()>) -> Result<(), Failure> {
    match result {
        // The reader has closed the pipe because it has read enough, as `head` does.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result.to("write to standard output")?),
    }
}

pub fn print_json(value: &impl Serialize) -> Result<(), Failure> {
    print_long(|out| {
        serde_json::to_writer_pretty(&mut *out, value)?;
        writeln!(out)
    })
}

pub fn warn(text: impl Display) {
    remark(format_args!("warning: {text}"));
}

pub fn remark(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Prints a command's failure. Once the log runs, it goes there, since that never blocks.
pub fn fail(Failure { cause, cure }: &Failure) {
    let text = match cure {
        Some(cure) => format!("error: {cause}\nhelp: {cure}\n"),
        None => format!("error: {cause}\n"),
    };
    match log::has_started() {
        true => log::output::write(&text),
        false => _ = io::stderr().write_all(text.as_bytes()),
    }
}
