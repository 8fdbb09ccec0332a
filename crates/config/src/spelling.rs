//! Finds the known key that is nearest to a mistyped one.

/// Drops case and punctuation, so that `AllowedIPs` and `allowed-ips` match `allowed_ips`. The
/// length is bounded to keep the edit distance cheap.
pub(crate) fn fold(key: &str) -> String {
    key.chars()
        .filter(char::is_ascii_alphanumeric)
        .map(|c| c.to_ascii_lowercase())
        .take(64)
        .collect()
}

pub(crate) fn nearest(folded: &str, keys: impl Iterator<Item = &'static str>) -> &'static str {
    let similarity = |known: &str| {
        let known = fold(known);
        // By edit distance alone, `keepalive` or `allowed` would match some unrelated short key.
        let contained = folded.len() >= 4 && known.contains(folded);
        strsim::normalized_damerau_levenshtein(&known, folded) + f64::from(u8::from(contained))
    };
    keys.max_by(|a, b| similarity(a).total_cmp(&similarity(b)))
        .unwrap_or_default()
}
