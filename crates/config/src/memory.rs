//! Bounds the memory that loading a file may take.
//!
//! A running gateway dies if an allocation fails, so it must refuse the file beforehand. The costs
//! here are upper bounds over all stages of loading, which `tests/load/memory.rs` verifies.

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::Hash;
use std::rc::Rc;

use crate::Error;

/// For each byte of a file: as it is read, as it is decoded, and as strings are taken from it.
pub(crate) const PER_FILE_BYTE: usize = 5;
/// Added for a file that is not UTF-8. An invalid byte decodes to three, the decoder's buffer may
/// double to four, and the text is then copied once.
pub(crate) const PER_NON_UTF8_BYTE: usize = 2;
pub(crate) const PER_PEER: usize = 1280;
/// Bytes for each item of a list's capacity.
const PER_ITEM: usize = 320;
/// A shorter list is not searched for duplicates, since they cost little.
const LONG_LIST: usize = 64;

/// The bytes that the files of one load may still take.
#[derive(Clone)]
pub(crate) struct Budget {
    total: usize,
    left: Rc<Cell<usize>>,
}

impl Budget {
    pub(crate) fn new(total: usize) -> Self {
        let left = Rc::new(Cell::new(total));
        Self { total, left }
    }

    pub(crate) fn unlimited() -> Self {
        Self::new(usize::MAX)
    }

    pub(crate) fn take(&self, bytes: usize) -> Result<(), Error> {
        let left = self.left.get().checked_sub(bytes).ok_or_else(|| {
            let free = self.total >> 20;
            Error::new(
                format!("the file may need more memory than the {free} MiB that are free"),
                "free some memory, raise the limit on memory, or shorten the file",
            )
        })?;
        self.left.set(left);
        Ok(())
    }

    /// Makes room for one more item.
    pub(crate) fn grow<T>(&self, list: &mut Vec<T>) -> Result<(), Error> {
        if list.len() == list.capacity() {
            self.reserve(list, list.len().max(1))?;
        }
        Ok(())
    }

    /// Like `grow`, for a list in which duplicates have no effect. A long list keeps each `key` at
    /// most twice, which is enough for the checks that refuse duplicates.
    pub(crate) fn grow_set<T, K: Eq + Hash>(
        &self,
        list: &mut Vec<T>,
        key: impl Fn(&T) -> &K,
    ) -> Result<(), Error> {
        if list.len() < list.capacity().max(LONG_LIST) {
            return self.grow(list);
        }
        let mut counts = HashMap::<_, usize>::new();
        let is_kept = |item| {
            let count = counts.entry(key(item)).or_default();
            *count += 1;
            *count <= 2
        };
        let mut kept = Vec::from_iter(list.iter().map(is_kept)).into_iter();
        list.retain(|_| kept.next() == Some(true));
        self.reserve(list, list.len())
    }

    fn reserve<T>(&self, list: &mut Vec<T>, room: usize) -> Result<(), Error> {
        self.take((list.len() + room).saturating_sub(list.capacity()) * PER_ITEM)?;
        list.reserve_exact(room);
        Ok(())
    }
}
