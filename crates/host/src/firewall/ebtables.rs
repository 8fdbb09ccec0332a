//! Finds the chains of ebtables-legacy that have rules or a drop policy.
//!
//! Linux does not list these tables. Asking for one loads its module, and creates it empty in this
//! namespace. So only a host with a bridge is asked, and only for tables whose modules are loaded.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::Path;

use socket2::{Domain, Socket, Type};
use tightwire_sys::error::check;

use super::{FilterHook, Place};

const TABLES: [&str; 3] = ["broute", "filter", "nat"];
/// The built-in chains, by hook.
const CHAINS: [&str; 6] = [
    "PREROUTING",
    "INPUT",
    "FORWARD",
    "OUTPUT",
    "POSTROUTING",
    "BROUTING",
];
/// A table above this size, about 5,000 rules, counts as unreadable.
const MAX_BYTES: usize = 1 << 20;
/// A table that is replaced during this many reads in a row counts as unreadable too.
const ATTEMPTS: usize = 4;

// From `linux/netfilter_bridge/ebtables.h`.
const EBT_SO_GET_INFO: c_int = 128;
const EBT_SO_GET_ENTRIES: c_int = 129;
const EBT_ACCEPT: i32 = -1;
/// The size of `struct ebt_entries`, which starts a chain, and the offsets of two of its fields.
const CHAIN_LEN: usize = 48;
const CHAIN_POLICY: usize = 40;
const CHAIN_RULES: usize = 44;
/// The offset of `next_offset` in `struct ebt_entry`, which starts a rule.
const RULE_NEXT_OFFSET: usize = 108;

/// `struct ebt_replace`, with addresses for its pointers.
#[derive(Default)]
#[repr(C)]
struct Replace {
    name: [u8; 32],
    valid_hooks: u32,
    nentries: u32,
    entries_size: u32,
    hook_entry: [usize; CHAINS.len()],
    num_counters: u32,
    counters: usize,
    entries: usize,
}

#[derive(Default)]
pub(super) struct Ebtables {
    /// The tables that Linux has said it lacks. Each further request would run modprobe.
    missing: Vec<&'static str>,
}

impl Ebtables {
    pub(super) fn scan(&mut self) -> io::Result<Vec<FilterHook>> {
        let is_loaded =
            |module: &str| Path::new(&format!("/sys/module/{module}/initstate")).exists();
        // If ebtables is not a loaded module, it is either built in or answers no request.
        let is_module = is_loaded("ebtables");
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
        let mut found = Vec::new();
        for table in TABLES {
            if (is_module || self.missing.contains(&table))
                && !is_loaded(&format!("ebtable_{table}"))
            {
                continue;
            }
            let was_replaced = |error: &io::Error| error.raw_os_error() == Some(libc::EINVAL);
            let mut attempts = (0..ATTEMPTS).map(|_| copy(&socket, table));
            let reply = attempts.find(|reply| !reply.as_ref().is_err_and(was_replaced));
            let (hooks, entries) =
                match reply.ok_or_else(|| io::Error::other("they keep changing"))? {
                    Err(error) if error.raw_os_error() == Some(libc::ENOPROTOOPT) => break,
                    Err(error) if error.kind() == ErrorKind::NotFound => {
                        self.missing.retain(|&it| it != table);
                        self.missing.push(table);
                        continue;
                    }
                    reply => reply?,
                };
            for hook in hooks_in_use(hooks, &entries).ok_or(ErrorKind::InvalidData)? {
                let what = format!(
                    "the ebtables-legacy chain `{table} {}`",
                    CHAINS[hook as usize]
                );
                found.push(FilterHook::new(Place::of_bridge_hook(hook), what));
            }
        }
        Ok(found)
    }
}

/// Returns the table's hooks as a bit mask, and its chains.
fn copy(socket: &Socket, table: &str) -> io::Result<(u32, Vec<u8>)> {
    let mut request = Replace::default();
    request.name[..table.len()].copy_from_slice(table.as_bytes());
    get(socket, EBT_SO_GET_INFO, &mut request, &mut [])?;
    if request.entries_size as usize > MAX_BYTES {
        let limit = MAX_BYTES >> 20;
        return Err(io::Error::other(format!("`{table}` exceeds {limit} MiB")));
    }
    let mut entries = vec![0; request.entries_size as usize];
    get(socket, EBT_SO_GET_ENTRIES, &mut request, &mut entries)?;
    Ok((request.valid_hooks, entries))
}

fn get(
    socket: &Socket,
    option: c_int,
    request: &mut Replace,
    entries: &mut [u8],
) -> io::Result<()> {
    (request.entries, request.num_counters) = (entries.as_mut_ptr().expose_provenance(), 0);
    let mut len = (size_of::<Replace>() + entries.len()) as libc::socklen_t;
    let (fd, request) = (socket.as_raw_fd(), std::ptr::from_mut(request).cast());
    // SAFETY: the kernel reads and writes one `Replace`. It fails unless the rest of `len` is the
    // size of the table, and only then writes that many bytes to `entries`.
    check(unsafe { libc::getsockopt(fd, libc::IPPROTO_IP, option, request, &mut len) }).map(drop)
}

/// A table starts with its built-in chains, in the order of their hooks.
fn hooks_in_use(valid_hooks: u32, mut entries: &[u8]) -> Option<Vec<u32>> {
    let word = |bytes: &[u8], at: usize| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
    let mut in_use = Vec::new();
    for hook in (0..CHAINS.len() as u32).filter(|hook| valid_hooks >> hook & 1 != 0) {
        let (policy, rules) = (word(entries, CHAIN_POLICY)?, word(entries, CHAIN_RULES)?);
        if policy.cast_signed() != EBT_ACCEPT || rules > 0 {
            in_use.push(hook);
        }
        entries = entries.get(CHAIN_LEN..)?;
        for _ in 0..rules {
            let len = word(entries, RULE_NEXT_OFFSET).filter(|&it| it > 0)?;
            entries = entries.get(len as usize..)?;
        }
    }
    Some(in_use)
}

#[cfg(test)]
mod fuzz {
    use tightwire_fuzz::fuzz;

    use super::*;

    const INPUT_FORWARD_AND_OUTPUT: u32 = 0b1110;

    fn chain(policy: i32, rules: u32) -> Vec<u8> {
        let header = [
            &[0; CHAIN_POLICY][..],
            &policy.to_ne_bytes(),
            &rules.to_ne_bytes(),
        ];
        let rule = [&[1; RULE_NEXT_OFFSET][..], &160_u32.to_ne_bytes(), &[0; 48]];
        [header.concat(), rule.concat().repeat(rules as usize)].concat()
    }

    #[test]
    fn ebtables_chains() {
        let table = [chain(EBT_ACCEPT, 0), chain(EBT_ACCEPT, 2), chain(-2, 0)].concat();
        let in_use = |input: &[u8]| hooks_in_use(INPUT_FORWARD_AND_OUTPUT, input);
        assert_eq!(in_use(&table), Some(vec![2, 3]));
        fuzz(10_000, &[table], |input| in_use(input).is_some());
    }
}
