//! Finds IPVS, which hooks into netfilter while it has a virtual service.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind};

use super::FilterHook;

/// The version, and the column headings of services and of their real servers.
const HEADER_LINES: usize = 3;

pub(super) fn scan() -> io::Result<Vec<FilterHook>> {
    let listing = match File::open("/proc/thread-self/net/ip_vs") {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        listing => BufReader::new(listing?),
    };
    let first_service = listing.lines().nth(HEADER_LINES).transpose()?;
    let hook = |_| FilterHook::everywhere("an IPVS service").nat_if(true);
    Ok(Vec::from_iter(first_service.map(hook)))
}
