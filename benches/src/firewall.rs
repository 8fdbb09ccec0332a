//! The rules behind which the benchmarks measure.

/// Returns a script for `nft -f`: a stateful firewall that drops by default, and masquerade for
/// the connections from the tunnel to the LAN.
pub fn stateful_firewall(lan: &str, listen_port: u16) -> String {
    format!(
        "flush ruleset
table inet gateway {{
    chain input {{
        type filter hook input priority filter; policy drop
        ct state established,related accept
        ct state invalid drop
        iifname {{ lo, {lan} }} accept
        udp dport {listen_port} accept
    }}
    chain forward {{
        type filter hook forward priority filter; policy drop
        jump banned
        ct state established,related accept
        ct state invalid drop
        oifname {lan} accept
        iifname {lan} accept
    }}
    chain banned {{
    }}
    chain postrouting {{
        type nat hook postrouting priority srcnat
        oifname {lan} masquerade
    }}
}}
"
    )
}

/// Returns a command for `nft` that bans an address which sends nothing, as fail2ban would. Every
/// forwarded packet meets the new rule.
pub fn ban(number: u8) -> String {
    format!("add rule inet gateway banned ip saddr 192.0.2.{number} drop")
}
