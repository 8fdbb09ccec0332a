//! Finds the tables of iptables-legacy and ip6tables-legacy that have rules or a drop policy.
//!
//! Requesting a table by name loads its module and creates the table, so only the tables that
//! `/proc` lists are requested.

#![allow(unsafe_code)]

#[cfg(test)]
mod fuzz;

use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::{array, fs, iter};

use socket2::{Domain, Socket, Type};
use tightwire_sys::error::check;

use super::FilterHook;

/// Reading a chain's policy takes a copy of the whole table. A table above this size, about 1,500
/// rules, is too costly to copy ten times a second, and counts as being in use.
const MAX_COPY_BYTES: usize = 256 << 10;
/// A table that is replaced during this many reads in a row counts as unreadable.
const ATTEMPTS: usize = 4;

// From `linux/netfilter_ipv4/ip_tables.h`. IPv6 has the same values.
const IPT_SO_GET_INFO: c_int = 64;
const IPT_SO_GET_ENTRIES: c_int = 65;
const XT_TABLE_MAXNAMELEN: usize = 32;
const NF_INET_NUMHOOKS: usize = 5;
/// In `ipt_getinfo`, after the name: the valid hooks, two offsets for each hook, and two sizes.
const INFO_WORDS: usize = 1 + 2 * NF_INET_NUMHOOKS + 2;
/// The offset of the rules in `ipt_get_entries`: after the name and the size, aligned for counters.
const ENTRIES: usize = (XT_TABLE_MAXNAMELEN + 4).next_multiple_of(align_of::<u64>());
/// The offset of the name in `xt_entry_target`.
const TARGET_NAME: usize = 2;
/// The target of the entries that begin a user's chain, and of the one that ends the table.
const XT_ERROR_TARGET: &[u8] = b"ERROR\0";
/// The offset of the verdict in `xt_standard_target`.
const VERDICT: usize = 32;
const ACCEPT: i32 = -libc::NF_ACCEPT - 1;

pub(super) struct Family {
    program: &'static str,
    module: &'static str,
    domain: Domain,
    level: c_int,
    /// The offset of the `target_offset` field in a rule. `next_offset` follows that field.
    target_offset: usize,
}

pub(super) const IPV4: Family = Family {
    program: "iptables-legacy",
    module: "ip_tables",
    domain: Domain::IPV4,
    level: libc::IPPROTO_IP,
    target_offset: 88,
};

pub(super) const IPV6: Family = Family {
    program: "ip6tables-legacy",
    module: "ip6_tables",
    domain: Domain::IPV6,
    level: libc::IPPROTO_IPV6,
    target_offset: 140,
};

/// A built-in chain, as offsets into its table. The policy is its last rule.
struct Chain {
    start: usize,
    policy: usize,
}

impl Family {
    pub(super) fn scan(&self) -> io::Result<Vec<FilterHook>> {
        let mut found = Vec::new();
        for table in self.table_names()?.lines() {
            let socket = Socket::new(self.domain, Type::RAW, Some(libc::IPPROTO_RAW.into()))?;
            let mut attempts = (0..ATTEMPTS).map(|_| self.is_in_use(&socket, table));
            let was_replaced = |error: &io::Error| error.kind() == ErrorKind::WouldBlock;
            let reply = attempts.find(|reply| !reply.as_ref().is_err_and(was_replaced));
            if reply.ok_or_else(|| io::Error::other("they keep changing"))?? {
                let what = format_args!("the {} table `{table}`", self.program);
                found.push(FilterHook::offloadable(what).nat_if(table == "nat"));
            }
        }
        Ok(found)
    }

    /// Returns one name on each line.
    fn table_names(&self) -> io::Result<String> {
        let directory = Path::new("/proc/thread-self/net");
        let file = format!("{}_names", self.module);
        match fs::read_to_string(directory.join(&file)) {
            Err(error) if error.kind() == ErrorKind::NotFound && directory.exists() => {
                Ok(String::new())
            }
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                if self.has_no_table_module() {
                    return Ok(String::new());
                }
                Err(io::Error::other(format!(
                    "/proc/net/{file} takes the group root, or CAP_DAC_READ_SEARCH"
                )))
            }
            Err(error) => Err(io::Error::other(format!("/proc/net/{file}: {error}"))),
            names => names,
        }
    }

    /// systemd loads `ip_tables` on hosts that never use it. Each table's module is a holder of it.
    fn has_no_table_module(&self) -> bool {
        let holders = fs::read_dir(format!("/sys/module/{}/holders", self.module));
        holders.is_ok_and(|mut holders| holders.next().is_none())
    }

    /// A rule counts even if no packet can reach it, since the rule may turn on conntrack.
    fn is_in_use(&self, socket: &Socket, table: &str) -> io::Result<bool> {
        let (chains, size) = self.chains(socket, table)?;
        if size > MAX_COPY_BYTES || chains.iter().any(|chain| chain.start != chain.policy) {
            return Ok(true);
        }
        let mut request = request(table, ENTRIES + size);
        request[XT_TABLE_MAXNAMELEN..][..4].copy_from_slice(&(size as u32).to_ne_bytes());
        let rules = &self.get(socket, IPT_SO_GET_ENTRIES, request)?[ENTRIES..];
        let drops = |chain: &Chain| self.verdict(rules, chain.policy) != Some(ACCEPT);
        Ok(chains.iter().any(drops) || self.has_rule_in_user_chain(rules, chains.len()))
    }

    /// Returns the built-in chains, and the table's size in bytes.
    fn chains(&self, socket: &Socket, table: &str) -> io::Result<(Vec<Chain>, usize)> {
        let info = self.get(
            socket,
            IPT_SO_GET_INFO,
            request(table, XT_TABLE_MAXNAMELEN + 4 * INFO_WORDS),
        )?;
        let (words, _) = info[XT_TABLE_MAXNAMELEN..].as_chunks();
        let [valid_hooks, offsets @ .., _rules, size]: [usize; INFO_WORDS] =
            array::from_fn(|index| u32::from_ne_bytes(words[index]) as usize);
        let chain = |hook: usize| Chain {
            start: offsets[hook],
            policy: offsets[NF_INET_NUMHOOKS + hook],
        };
        let hooks = (0..NF_INET_NUMHOOKS).filter(|hook| valid_hooks & 1 << hook != 0);
        Ok((hooks.map(chain).collect(), size))
    }

    /// Returns the first rule's target, and the remaining rules.
    fn split<'a>(&self, rules: &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
        let &[a, b, c, d] = rules.get(self.target_offset..)?.first_chunk()?;
        let [target, length] = [[a, b], [c, d]].map(|it| usize::from(u16::from_ne_bytes(it)));
        let (rule, rest) = rules.split_at_checked(length.max(self.target_offset))?;
        Some((rule.get(target..)?, rest))
    }

    fn verdict(&self, rules: &[u8], offset: usize) -> Option<i32> {
        let (target, _) = self.split(rules.get(offset..)?)?;
        Some(i32::from_ne_bytes(*target.get(VERDICT..)?.first_chunk()?))
    }

    /// Whether a table whose built-in chains are empty has a rule in a user's chain. An empty table
    /// has a policy for each built-in chain, a head and a tail for each other chain, and an end.
    fn has_rule_in_user_chain(&self, rules: &[u8], built_in: usize) -> bool {
        let entries = iter::successors(self.split(rules), |(_, rest)| self.split(rest));
        let (mut errors, mut others) = (0, 0);
        for (target, _) in entries {
            match target.get(TARGET_NAME..) {
                Some(name) if name.starts_with(XT_ERROR_TARGET) => errors += 1,
                _ => others += 1,
            }
        }
        others + 1 != built_in + errors
    }

    /// The kernel reads the request from `buffer`, and writes its reply over the request.
    fn get(&self, socket: &Socket, option: c_int, mut buffer: Vec<u8>) -> io::Result<Vec<u8>> {
        let (fd, mut len) = (socket.as_raw_fd(), buffer.len() as libc::socklen_t);
        // SAFETY: the kernel reads and writes at most `len` bytes of `buffer`.
        check(unsafe {
            libc::getsockopt(fd, self.level, option, buffer.as_mut_ptr().cast(), &mut len)
        })?;
        Ok(buffer)
    }
}

/// Returns a zeroed buffer that begins with the table's name.
fn request(table: &str, bytes: usize) -> Vec<u8> {
    let mut request = Vec::from_iter(table.bytes().take(XT_TABLE_MAXNAMELEN - 1));
    request.resize(bytes, 0);
    request
}
