//! Reads an nftables set, and its elements if it is small or is a verdict map.

use std::io;
use std::ops::ControlFlow::{Break, Continue};

use rustc_hash::FxHashSet;

use super::messages::one_or_many;
use super::{Attributes, Loader, MAX_ELEMENTS, Request, expression_name, set_expressions};
use crate::bits::number;
use crate::rule::{Truth, Verdict};
use crate::rule_set::{check_limit, invalid};
use crate::set::{Data, Elements, Key, Set};

/// A lookup in a larger set is not evaluated. Each end of an interval counts as an element.
const SMALL_SET: usize = 1024;
/// Concatenated ranges are searched one by one, so fewer of them are evaluated.
const MAX_RANGES: usize = 256;
/// A larger verdict map could lead anywhere.
const MAX_VERDICT_MAP: usize = 1 << 17;

const NFTA_SET_FLAGS: u16 = 3;
const NFTA_SET_KEY_LEN: u16 = 5;
const NFTA_SET_DATA_TYPE: u16 = 6;
const NFTA_SET_DATA_LEN: u16 = 7;
const NFTA_SET_DESC: u16 = 9;
const NFTA_SET_OBJ_TYPE: u16 = 15;
const NFTA_SET_DESC_SIZE: u16 = 1;
const NFTA_SET_DESC_CONCAT: u16 = 2;
const NFTA_SET_FIELD_LEN: u16 = 1;
const NFT_SET_CONSTANT: u32 = 0x2;
const NFT_SET_INTERVAL: u32 = 0x4;
const NFT_SET_TIMEOUT: u32 = 0x10;
const NFT_SET_EVAL: u32 = 0x20;
/// The flags up to `NFT_SET_EXPR`.
const KNOWN_FLAGS: u32 = 0x1ff;
const NFT_DATA_VERDICT: u32 = 0xffff_ff00;
const NFT_DATA_VALUE_MAXLEN: u32 = 64;
pub(super) const NFT_OBJECT_COUNTER: u32 = 1;
/// A rule may add to a set that lacks the flag `dynamic`. Linux then gives the set this size, which
/// tells of such a rule even in a chain that is not read.
const SIZE_AFTER_DYNSET: u32 = 0xffff;

const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_DATA: u16 = 2;
const NFTA_SET_ELEM_FLAGS: u16 = 3;
const NFTA_SET_ELEM_EXPR: u16 = 7;
const NFTA_SET_ELEM_KEY_END: u16 = 10;
const NFTA_SET_ELEM_EXPRESSIONS: u16 = 11;
const NFT_SET_ELEM_INTERVAL_END: u32 = 1;
const NFT_SET_ELEM_CATCHALL: u32 = 2;

struct Element {
    key: Key,
    /// The other corner of a concatenated range.
    key_end: Key,
    /// `None` for the end of an interval.
    data: Option<Data>,
}

fn keep_state<'a>(mut expressions: impl Iterator<Item = Attributes<'a>>) -> bool {
    expressions.any(|it| expression_name(it) != "counter")
}

impl Loader<'_> {
    pub(super) fn set(&mut self, name: &str) -> io::Result<Set> {
        let mut message = Vec::new();
        (self.source)(Request::Set(name), &mut |reply| {
            message = reply.to_vec();
            Continue(())
        })?;
        let damaged = || invalid(format!("the set {name:?} is damaged"));
        let header = Attributes::of_message(&message);
        let key_len = header.u32(NFTA_SET_KEY_LEN);
        let key_len = key_len.filter(|it| (1..=NFT_DATA_VALUE_MAXLEN).contains(it));
        let is_verdict_map = header.u32(NFTA_SET_DATA_TYPE) == Some(NFT_DATA_VERDICT);
        let data_len = header.u32(NFTA_SET_DATA_LEN).filter(|_| !is_verdict_map);
        let mut set = Set {
            key_len: key_len.ok_or_else(damaged)? as usize,
            data_len: data_len.unwrap_or(0),
            elements: Elements::Undecided(Truth::Unknown),
            catch_all: None,
            verdicts: Vec::new(),
        };
        let mut undecided = volatility(&message);
        let limit = if is_verdict_map {
            MAX_VERDICT_MAP
        } else {
            SMALL_SET
        };
        let (messages, count) = match undecided {
            Some(_) if !is_verdict_map => Default::default(),
            _ => self.element_messages(name, limit)?,
        };
        if count > limit {
            undecided = undecided.max(Some(Truth::Unknown));
            set.verdicts
                .extend(is_verdict_map.then_some(Verdict::Unknown));
        }
        let mut elements = Vec::new();
        for element in messages.iter().flat_map(|it| elements_in(it)) {
            if keep_state(one_or_many(
                element,
                NFTA_SET_ELEM_EXPR,
                NFTA_SET_ELEM_EXPRESSIONS,
            )) {
                undecided = Some(Truth::Stateful);
            }
            let flags = element.u32(NFTA_SET_ELEM_FLAGS).unwrap_or(0);
            let data = match element.data(NFTA_SET_ELEM_DATA) {
                _ if flags & NFT_SET_ELEM_INTERVAL_END != 0 => None,
                _ if is_verdict_map => {
                    let verdict = element
                        .get(NFTA_SET_ELEM_DATA)
                        .and_then(|it| self.verdict(it));
                    set.verdicts.push(verdict.ok_or_else(damaged)?);
                    verdict.map(Data::Verdict)
                }
                value => Some(value.map_or(Data::None, |it| Data::Value(number(it)))),
            };
            if flags & NFT_SET_ELEM_CATCHALL != 0 {
                set.catch_all = data;
                continue;
            }
            let key = element.data(NFTA_SET_ELEM_KEY).ok_or_else(damaged)?;
            let key_end = element.data(NFTA_SET_ELEM_KEY_END).unwrap_or(key).into();
            let key = key.into();
            elements.push(Element { key, key_end, data });
        }
        // Linux resumes a dump by position. If it has resized the set meanwhile, some elements have
        // come twice and others not at all.
        let mut seen = FxHashSet::default();
        if !(elements.iter()).all(|it| seen.insert((&it.key, &it.key_end, it.data.is_some()))) {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        drop(seen);
        set.verdicts.sort_unstable();
        set.verdicts.dedup();
        set.elements = undecided.map_or_else(|| arrange(header, elements), Elements::Undecided);
        Ok(set)
    }

    /// Stops after the message that passes the limit. Also returns the number of elements.
    fn element_messages(&mut self, set: &str, limit: usize) -> io::Result<(Vec<Vec<u8>>, usize)> {
        let (mut messages, mut count) = (Vec::new(), 0);
        (self.source)(Request::Elements(set), &mut |message| {
            count += elements_in(message).count();
            messages.push(message.to_vec());
            if count > limit {
                Break(())
            } else {
                Continue(())
            }
        })?;
        self.rule_set.element_count += count;
        check_limit(self.rule_set.element_count, MAX_ELEMENTS, "set elements")?;
        Ok((messages, count))
    }
}

fn elements_in(message: &[u8]) -> impl Iterator<Item = Attributes<'_>> {
    let list = Attributes::of_message(message).get(NFTA_SET_ELEM_LIST_ELEMENTS);
    list.unwrap_or_default().iter().map(|it| it.1)
}

/// The result of every lookup in a set that keeps state, or that changes without a transaction.
fn volatility(message: &[u8]) -> Option<Truth> {
    let set = Attributes::of_message(message);
    let flags = set.u32(NFTA_SET_FLAGS).unwrap_or(0);
    let size = set
        .get(NFTA_SET_DESC)
        .and_then(|it| it.u32(NFTA_SET_DESC_SIZE));
    let has_objects = (set.u32(NFTA_SET_OBJ_TYPE)).is_some_and(|it| it != NFT_OBJECT_COUNTER);
    let is_added_to = flags & NFT_SET_CONSTANT == 0 && size == Some(SIZE_AFTER_DYNSET);
    // A rule that adds an element can attach a limit to it, which every lookup then runs.
    let is_dynamic = flags & NFT_SET_EVAL != 0;
    let is_known = flags & !KNOWN_FLAGS == 0;
    if has_objects || is_dynamic || !is_known || keep_state(set_expressions(message)) {
        Some(Truth::Stateful)
    } else {
        (is_added_to || flags & NFT_SET_TIMEOUT != 0).then_some(Truth::Varying)
    }
}

fn arrange(set: Attributes, elements: Vec<Element>) -> Elements {
    let fields = set
        .get(NFTA_SET_DESC)
        .and_then(|it| it.get(NFTA_SET_DESC_CONCAT));
    let lens = fields
        .unwrap_or_default()
        .iter()
        .map(|it| it.1.u32(NFTA_SET_FIELD_LEN));
    let field_lens = Vec::from_iter(lens.map(|it| it.unwrap_or(0).min(16) as usize));
    let elements = elements.into_iter();
    if set.u32(NFTA_SET_FLAGS).unwrap_or(0) & NFT_SET_INTERVAL == 0 {
        Elements::Exact(elements.filter_map(|it| Some((it.key, it.data?))).collect())
    } else if field_lens.len() < 2 {
        // Where one interval ends and the next begins, the beginning must come last.
        let mut bounds = Vec::from_iter(elements.map(|it| (it.key, it.data)));
        bounds.sort_by(|a, b| (&a.0, a.1.is_some()).cmp(&(&b.0, b.1.is_some())));
        Elements::Intervals(bounds)
    } else if elements.len() <= MAX_RANGES {
        let ranges = elements.filter_map(|it| Some((it.key, it.key_end, it.data?)));
        let ranges = ranges.collect();
        Elements::Ranges { field_lens, ranges }
    } else {
        Elements::Undecided(Truth::Unknown)
    }
}
