//! An nftables set or map, as far as its elements have been read.

use rustc_hash::FxHashMap;

use crate::rule::{Truth, Verdict};

pub(crate) type Key = Box<[u8]>;

#[derive(Debug)]
pub(crate) struct Set {
    pub key_len: usize,
    /// The length of a map's values. Zero for a set and a verdict map.
    pub data_len: u32,
    pub elements: Elements,
    pub catch_all: Option<Data>,
    /// Each verdict of a verdict map, once.
    pub verdicts: Vec<Verdict>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Data {
    None,
    Value(u128),
    Verdict(Verdict),
}

#[derive(Debug)]
pub(crate) enum Elements {
    /// Every lookup has this result, since the set is large, changes by itself or keeps state.
    Undecided(Truth),
    Exact(FxHashMap<Key, Data>),
    /// Sorted. Each entry holds up to the next, and `None` begins a gap.
    Intervals(Vec<(Key, Option<Data>)>),
    /// Concatenated ranges: each field lies between that of the first key and that of the second.
    Ranges {
        field_lens: Vec<usize>,
        ranges: Vec<(Key, Key, Data)>,
    },
}

impl Set {
    /// The result of a lookup if that does not depend on the key.
    pub fn result_for_any_key(&self) -> Option<Truth> {
        let is_empty = match &self.elements {
            Elements::Undecided(truth) => return Some(*truth),
            Elements::Exact(keys) => keys.is_empty(),
            Elements::Intervals(bounds) => bounds.is_empty(),
            Elements::Ranges { ranges, .. } => ranges.is_empty(),
        };
        (self.catch_all.is_some() || is_empty).then(|| self.catch_all.is_some().into())
    }

    /// Fails with the truth of the lookup if the element is not certain.
    pub fn find(&self, key: &[u8]) -> Result<Option<Data>, Truth> {
        let found = match &self.elements {
            Elements::Undecided(truth) => return Err(*truth),
            Elements::Exact(keys) => keys.get(key).copied(),
            Elements::Intervals(bounds) => {
                let (below, _) = bounds.split_at(bounds.partition_point(|it| *it.0 <= *key));
                below.last().and_then(|it| it.1)
            }
            Elements::Ranges { field_lens, ranges } => {
                let holds = |it: &&(Key, Key, Data)| is_within(key, &it.0, &it.1, field_lens);
                let mut found = ranges.iter().filter(holds).map(|it| it.2);
                let first = found.next();
                if found.any(|other| Some(other) != first) {
                    return Err(Truth::True);
                }
                first
            }
        };
        Ok(found.or(self.catch_all))
    }
}

fn is_within(key: &[u8], low: &[u8], high: &[u8], field_lens: &[usize]) -> bool {
    let mut start = 0;
    field_lens.iter().all(|len| {
        let field = start..start + len;
        start += len.next_multiple_of(4);
        let [low, key, high] = [low, key, high].map(|it| it.get(field.clone()));
        low <= key && key <= high
    })
}
