//! Edits a list of prefixes item by item, so that each item keeps its comments.

use std::collections::HashSet;

use ipnet::IpNet;
use toml_edit::{Array, RawString, Value};

use crate::value;

/// Keeps the written items whose `meaning` is in `new`, and appends what is missing.
pub(super) fn update(written: &mut Array, new: &Array, meaning: fn(IpNet) -> IpNet) {
    let read = |item: &Value| value::prefix(item.as_str()?).ok().map(meaning);
    let mut missing: HashSet<_> = new.iter().map(read).collect();
    let mut closing = raw(Some(written.trailing())).to_owned();
    if let Some(last) = written.iter_mut().last() {
        closing.insert_str(0, raw(last.decor().suffix()));
        last.decor_mut().set_suffix("");
    }

    // `toml_edit` stores an item's trailing comment with the next item, which may get removed.
    let mut line_end = None;
    let mut indent = None;
    let mut items = Vec::with_capacity(new.len());
    for item in written.iter() {
        let before = raw(item.decor().prefix());
        indent = before.rsplit_once('\n').map(|(_, it)| it).or(indent);
        if missing.remove(&read(item)) {
            let mut item = item.clone();
            item.decor_mut()
                .set_prefix(with_first_line(before, line_end.take()));
            items.push(item);
        } else {
            line_end = line_end.or(first_line(before));
        }
    }
    line_end = line_end.or(first_line(&closing));
    for item in new.iter().filter(|item| missing.contains(&read(item))) {
        items.push(match indent {
            Some(indent) => {
                let before = format!("{}\n{indent}", line_end.replace("").unwrap_or(""));
                item.clone().decorated(before, "")
            }
            None => item.clone(),
        });
    }
    if let Some(first) = items.first_mut().filter(|_| indent.is_none()) {
        first.decor_mut().set_prefix("");
    }
    let (closing, is_multiline) = (with_first_line(&closing, line_end), indent.is_some());
    written.clear();
    items
        .into_iter()
        .for_each(|item| written.push_formatted(item));
    written.set_trailing_comma(is_multiline);
    written.set_trailing(closing);
}

fn raw(text: Option<&RawString>) -> &str {
    text.and_then(RawString::as_str).unwrap_or("")
}

fn first_line(text: &str) -> Option<&str> {
    text.split_once('\n').map(|(first, _)| first)
}

fn with_first_line(text: &str, first: Option<&str>) -> String {
    let rest = text.split_once('\n').map_or(text, |(_, rest)| rest);
    first.map_or(text.to_owned(), |first| format!("{first}\n{rest}"))
}
