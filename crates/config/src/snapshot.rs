//! Keeps the files that one load has read, so that another gives the same result whatever has become
//! of them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::rc::Rc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::source::{Access, Contents};

/// Configuration files and key files, by path. Clones share them.
#[derive(Clone, Default)]
pub struct Snapshot(Rc<RefCell<BTreeMap<OsString, Entry>>>);

#[derive(Serialize, Deserialize)]
struct Entry {
    text: String,
    access: Access,
    has_replacements: bool,
}

impl Snapshot {
    pub(crate) fn get(&self, path: &Path) -> Option<Contents> {
        (self.0.borrow().get(path.as_os_str())).map(|entry| Contents {
            text: entry.text.clone().into(),
            access: entry.access,
            has_replacements: entry.has_replacements,
        })
    }

    pub(crate) fn insert(&self, path: &Path, contents: &Contents) {
        let entry = Entry {
            text: String::clone(&contents.text),
            access: contents.access,
            has_replacements: contents.has_replacements,
        };
        self.0.borrow_mut().insert(path.into(), entry);
    }
}

impl Serialize for Snapshot {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        RefCell::serialize(&self.0, serializer)
    }
}

impl<'de> Deserialize<'de> for Snapshot {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        RefCell::deserialize(deserializer).map(|files| Self(Rc::new(files)))
    }
}
