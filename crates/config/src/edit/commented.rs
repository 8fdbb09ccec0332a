//! Finds the allowed IPs of peers that are commented out, and may return.

use ipnet::IpNet;

use crate::parse_prefix;

/// Any marker may stand between the `#` and the key, such as PiVPN's `[disabled]`.
pub(super) fn allowed_ips(text: &str) -> Vec<IpNet> {
    let (mut found, mut is_in_list) = (Vec::new(), false);
    for line in text.lines() {
        let Some(comment) = line.trim_start().strip_prefix('#') else {
            is_in_list = false;
            continue;
        };
        let values = match comment.split_once('=').filter(|it| is_allowed_ips(it.0)) {
            Some((_, values)) => {
                is_in_list = values.contains('[');
                values
            }
            None if is_in_list => comment,
            None => continue,
        };
        is_in_list &= !values.contains(']');
        let words = values.split(|c: char| !c.is_ascii_hexdigit() && !".:/".contains(c));
        found.extend(words.filter_map(|word| parse_prefix(word).ok()));
    }
    found
}

fn is_allowed_ips(key: &str) -> bool {
    let key = key.trim_end().to_ascii_lowercase();
    key.ends_with("allowedips") || key.ends_with("allowed_ips")
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_allowed_ips_in_comments_are_found() {
        let text = r#"
            AllowedIPs = 10.0.0.1/32
            # [Peer]
            # Endpoint = 10.0.0.9:51820
            #allowedips=10.0.0.2/32,fd00::2/128
            #[disabled] AllowedIPs = 10.0.0.3
            # 10.0.0.9 is the printer.
            ## allowed_ips = [
            #     "10.0.0.4/32", # the laptop
            #     '10.1.0.0/16',
            # ]
            # 10.0.0.9/32
        "#;
        let found = Vec::from_iter(super::allowed_ips(text).iter().map(ToString::to_string));
        let expected = "10.0.0.2/32 fd00::2/128 10.0.0.3/32 10.0.0.4/32 10.1.0.0/16";
        assert_eq!(found.join(" "), expected);
    }
}
