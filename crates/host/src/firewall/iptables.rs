//! Copies the tables of iptables-legacy and ip6tables-legacy, and finds those that are in use.
//!
//! Requesting a table by name loads its module and creates the table, so only the tables that
//! `/proc` lists are requested.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::Path;

use socket2::{Domain, Socket, Type};
use tightwire_ruleset::RuleSet;
use tightwire_ruleset::legacy::{INFO_BYTES, Info, Table};
use tightwire_sys::error::check;

use super::FilterHook;

/// Reading a chain's policy takes a copy of the whole table. For a scan, a table above this size,
/// about 1,500 rules, is not worth copying, and counts as being in use.
const MAX_SCAN_BYTES: usize = 256 << 10;
/// The rules of a table above this size, about 100,000 of them, are not read.
const MAX_READ_BYTES: usize = 16 << 20;
/// A table that is replaced during this many reads in a row counts as unreadable.
const ATTEMPTS: usize = 4;

// From `linux/netfilter_ipv4/ip_tables.h`. IPv6 has the same values.
const IPT_SO_GET_INFO: c_int = 64;
const IPT_SO_GET_ENTRIES: c_int = 65;
const XT_TABLE_MAXNAMELEN: usize = 32;
/// The offset of the rules in `ipt_get_entries`: after the name and the size, aligned for counters.
const ENTRIES: usize = (XT_TABLE_MAXNAMELEN + 4).next_multiple_of(align_of::<u64>());

pub(super) struct Family {
    program: &'static str,
    module: &'static str,
    family: tightwire_ruleset::Family,
    domain: Domain,
    level: c_int,
}

pub(super) const IPV4: Family = Family {
    program: "iptables-legacy",
    module: "ip_tables",
    family: tightwire_ruleset::Family::Ip,
    domain: Domain::IPV4,
    level: libc::IPPROTO_IP,
};

pub(super) const IPV6: Family = Family {
    program: "ip6tables-legacy",
    module: "ip6_tables",
    family: tightwire_ruleset::Family::Ip6,
    domain: Domain::IPV6,
    level: libc::IPPROTO_IPV6,
};

/// What a family's tables hold for packets in mid-flow.
#[derive(PartialEq)]
pub(super) struct Snapshot {
    family: tightwire_ruleset::Family,
    tables: Vec<Table>,
    has_nat: bool,
}

impl Snapshot {
    pub(super) fn add_to(&self, rules: &mut RuleSet) -> io::Result<()> {
        if self.has_nat {
            rules.add_nat(self.family);
        }
        self.tables.iter().try_for_each(|it| rules.add_legacy(it))
    }
}

impl Family {
    /// A rule counts even if no packet can reach it, since the rule may turn on conntrack.
    pub(super) fn scan(&self) -> io::Result<Vec<FilterHook>> {
        let mut found = Vec::new();
        self.for_each_table(|socket, table, info| {
            if info.size > MAX_SCAN_BYTES
                || info.has_rule_in_built_in_chain()
                || !self.copy(socket, table, info)?.is_empty()
            {
                let what = format_args!("the {} table `{table}`", self.program);
                found.push(FilterHook::offloadable(what).nat_if(table == "nat"));
            }
            Ok(())
        })?;
        Ok(found)
    }

    pub(super) fn snapshot(&self) -> io::Result<Snapshot> {
        let (mut tables, mut has_nat) = (Vec::new(), false);
        self.for_each_table(|socket, table, info| {
            if table == "nat" {
                has_nat = info.has_rule_in_built_in_chain();
            } else if info.size <= MAX_READ_BYTES {
                tables.push(self.copy(socket, table, info)?);
            } else {
                let (program, limit) = (self.program, MAX_READ_BYTES >> 20);
                let what = format!("the {program} table `{table}` exceeds {limit} MiB");
                return Err(io::Error::other(what));
            }
            Ok(())
        })?;
        Ok(Snapshot {
            family: self.family,
            tables,
            has_nat,
        })
    }

    /// Calls `read` again if the table was replaced before `read` could copy it.
    fn for_each_table(
        &self,
        mut read: impl FnMut(&Socket, &str, Info) -> io::Result<()>,
    ) -> io::Result<()> {
        for table in self.table_names()?.lines() {
            let socket = Socket::new(self.domain, Type::RAW, Some(libc::IPPROTO_RAW.into()))?;
            let mut attempts =
                (0..ATTEMPTS).map(|_| read(&socket, table, self.info(&socket, table)?));
            let was_replaced = |error: &io::Error| error.kind() == ErrorKind::WouldBlock;
            let reply = attempts.find(|reply| !reply.as_ref().is_err_and(was_replaced));
            reply.ok_or_else(|| io::Error::other("they keep changing"))??;
        }
        Ok(())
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

    fn info(&self, socket: &Socket, table: &str) -> io::Result<Info> {
        let request = request(table, XT_TABLE_MAXNAMELEN + INFO_BYTES);
        let reply = self.get(socket, IPT_SO_GET_INFO, request)?;
        Ok(Info::parse(
            reply.last_chunk().ok_or(ErrorKind::UnexpectedEof)?,
        ))
    }

    fn copy(&self, socket: &Socket, table: &str, info: Info) -> io::Result<Table> {
        let mut request = request(table, ENTRIES + info.size);
        request[XT_TABLE_MAXNAMELEN..][..4].copy_from_slice(&(info.size as u32).to_ne_bytes());
        let mut entries = self.get(socket, IPT_SO_GET_ENTRIES, request)?;
        entries.drain(..ENTRIES);
        // Linux notices only a change of size, and not that the chains have moved.
        if self.info(socket, table)? != info {
            return Err(ErrorKind::WouldBlock.into());
        }
        Ok(Table::new(
            self.domain == Domain::IPV4,
            table,
            info,
            entries,
        ))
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
