//! Asks `nft` or `iptables` for a rule's exact text. Only commands do this, never the gateway.

use std::process::Command;

use crate::api::rule::RuleLocation;

const IPTABLES: [&str; 4] = [
    "iptables-nft",
    "ip6tables-nft",
    "iptables-legacy",
    "ip6tables-legacy",
];
/// A rule can hold an anonymous set of any size, so its text is cut.
const MAX_CHARS: usize = 500;

/// Returns the rule on one line, unescaped, or `None` if its program is missing or cannot list it.
/// The caller must be in the gateway's network namespace.
pub fn of(rule: &RuleLocation) -> Option<String> {
    let output = listing(rule)?.output().ok()?;
    let listed = String::from_utf8_lossy(&output.stdout);
    let text = match rule.program.as_str() {
        _ if !output.status.success() => return None,
        "nft" => nft_rule(&listed, rule.handle?)?,
        program => iptables_rule(&listed, program, &rule.table)?,
    };
    Some(match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    })
}

fn listing(rule: &RuleLocation) -> Option<Command> {
    let (family, table, chain) = (&rule.family, &rule.table, &rule.chain);
    let position = rule.position?.to_string();
    // nft joins its arguments into a script, in which a name with `;` would start another command.
    if ![family, table, chain].into_iter().all(|it| is_plain(it)) {
        return None;
    }
    let mut command = Command::new(&rule.program);
    match rule.program.as_str() {
        "nft" => command.args(["-a", "-s", "list", "chain", family, table, chain]),
        program if IPTABLES.contains(&program) => {
            command.args(["-w", "1", "-t", table, "-S", chain, &position])
        }
        _ => return None,
    };
    Some(command)
}

fn is_plain(name: &str) -> bool {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || "_-./".contains(it);
    !name.is_empty() && !name.starts_with('-') && name.chars().all(is_allowed)
}

/// A rule with an anonymous chain spans several lines, of which the last has the handle.
fn nft_rule(listed: &str, handle: u64) -> Option<String> {
    const RULE_INDENT: &str = "\t\t";
    let (before, _) = listed.split_once(&format!(" # handle {handle}\n"))?;
    let mut lines = Vec::new();
    for line in before.lines().rev() {
        let line = line.strip_prefix(RULE_INDENT)?;
        lines.push(line.trim());
        if !line.starts_with(['\t', '}']) {
            break;
        }
    }
    lines.reverse();
    Some(lines.join("; ").replace("{; ", "{ ").replace("; }", " }"))
}

fn iptables_rule(listed: &str, program: &str, table: &str) -> Option<String> {
    let rule = listed.trim_end();
    (rule.starts_with("-A ")).then(|| format!("{program} -t {table} {rule}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn location(program: &str, chain: &str) -> RuleLocation {
        RuleLocation {
            program: program.into(),
            family: "ip".into(),
            table: "filter".into(),
            chain: chain.into(),
            position: Some(2),
            handle: Some(7),
        }
    }

    #[test]
    fn only_known_programs_run_and_only_with_plain_names() {
        for program in IPTABLES.into_iter().chain(["nft"]) {
            assert!(listing(&location(program, "ufw-user_input.1")).is_some());
            for name in ["c; flush ruleset", "a b", "c\n", "-F", "$x", "\"c\"", ""] {
                assert!(listing(&location(program, name)).is_none(), "{name}");
            }
        }
        assert!(listing(&location("reboot", "c")).is_none());
    }

    #[test]
    fn an_nft_rule_is_found_by_its_handle() {
        let listed = "table inet t {\n\tchain c { # handle 1\n\
            \t\ttype filter hook forward priority filter; policy accept;\n\
            \t\tlimit rate 10/second accept comment \"x # handle 8\" # handle 4\n\
            \t\tip saddr 192.0.2.4 jump {\n\t\t\tlog\n\t\t\tdrop\n\t\t} # handle 8\n\
            \t\tcounter # handle 40\n\t}\n}\n";
        let expected = [
            (
                4,
                Some("limit rate 10/second accept comment \"x # handle 8\""),
            ),
            (8, Some("ip saddr 192.0.2.4 jump { log; drop }")),
            (40, Some("counter")),
            (1, None),
            (5, None),
        ];
        for (handle, text) in expected {
            assert_eq!(nft_rule(listed, handle).as_deref(), text, "{handle}");
        }
    }

    #[test]
    fn an_iptables_rule_that_has_gone_has_no_text() {
        assert_eq!(iptables_rule("", "iptables-nft", "filter"), None);
    }
}
