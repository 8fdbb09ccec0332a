//! Which known key a mistyped one was meant to be.

/// Drops what sets `AllowedIPs` and `allowed-ips` apart from `allowed_ips`, and bounds the length
/// for the sake of the edit distance.
pub(crate) fn fold(key: &str) -> String {
    key.chars()
        .filter(char::is_ascii_alphanumeric)
        .map(|c| c.to_ascii_lowercase())
        .take(64)
        .collect()
}

pub(crate) fn nearest(folded: &str, keys: impl Iterator<Item = &'static str>) -> &'static str {
    let likeness = |known: &str| {
        let known = fold(known);
        // Edit distance alone would lead from `keepalive` or `allowed` to any short key.
        let contained = folded.len() >= 4 && known.contains(folded);
        strsim::normalized_damerau_levenshtein(&known, folded) + f64::from(u8::from(contained))
    };
    keys.max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
        .unwrap_or_default()
}
