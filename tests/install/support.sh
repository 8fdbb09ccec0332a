# What the checks of units.sh are made of. The gateway's peers are the kernel's WireGuard, in the
# namespace `far`.

export SYSTEMD_PAGER= SYSTEMD_COLORS=0

on_failure() {
    echo "FAILED in ${FUNCNAME[*]:1}, at lines ${BASH_LINENO[*]}: $BASH_COMMAND"
    journalctl --lines=40 --output=short-monotonic --no-hostname
    exit 1
}
set -Eeu -o pipefail
trap on_failure ERR

run_checks() {
    for check; do
        local start=$SECONDS
        $check
        echo "ok: ${check//_/ } ($((SECONDS - start)) s)"
    done
}

# `! COMMAND` would not stop the script.
fails() { ! "$@" &>/dev/null; }

equal() { [ "$1" = "$2" ] || { echo "expected '$2', but got '$1'" && false; }; }

# Whether the output of a command holds a text.
says() {
    local text=$1 output
    output=$("${@:2}" 2>&1) || true
    [[ $output == *"$text"* ]] || { echo "no '$text' in: $output" && false; }
}

eventually() {
    local deadline=$((SECONDS + 60))
    until "$@" &>/dev/null; do
        ((SECONDS < deadline)) || { "$@"; return; }
        sleep 0.5
    done
}

property() { systemctl show --value --property="$2" "$1"; }

logged() { journalctl --sync && says "$2" journalctl --output=cat --unit="$1"; }

has_restarted() { [ "$(property "$1" NRestarts) $(property "$1" SubState)" = "$2 running" ]; }

reaches() { ping -q -c 1 -W 2 "$1" >/dev/null; }

# The guest's NICs are named by their addresses.
nic() { basename "$(dirname "$(grep -l "$1" /sys/class/net/*/address)")"; }

lay_cable() {
    ip link set "$(nic 02:74:77:00:00:00)" name wan0
    ip link set "$(nic 02:74:77:00:00:01)" netns far name wan0
    ip address add 192.0.2.1/24 dev wan0
    ip link set wan0 up
    ip -n far address add 192.0.2.2/24 dev wan0
    ip -n far link set wan0 up
}

# Tunnel N has 10.0.N.0/24. Writes /etc/wireguard/wgN.conf, with further [Interface] lines from
# standard input, and starts its peer.
make_tunnel() {
    local n=$1 ours theirs
    ours=$(wg genkey) theirs=$(wg genkey)
    ip -n far link add "peer$n" up type wireguard
    ip -n far address add "10.0.$n.2/24" dev "peer$n"
    ip netns exec far wg set "peer$n" listen-port "5182$n" private-key <(echo "$theirs") \
        peer "$(wg pubkey <<<"$ours")" allowed-ips "10.0.$n.1"
    install -m 600 /dev/stdin "/etc/wireguard/wg$n.conf" <<END
[Interface]
PrivateKey = $ours
Address = 10.0.$n.1/24
ListenPort = 5182$n
$(cat)

[Peer]
PublicKey = $(wg pubkey <<<"$theirs")
Endpoint = 192.0.2.2:5182$n
AllowedIPs = 10.0.$n.2/32
END
}

new_public_key() { wg genkey | wg pubkey; }

add_peer_to() { printf '\n[Peer]\nPublicKey = %s\n' "$2" >>"/etc/wireguard/$1.conf"; }

is_accelerated() { says '"path": "zero-copy"' tightwire show "$1" --json; }

hook_rules() { iptables -S FORWARD | grep -c -- '-i wg0' || true; }

# After the command, the unit still has its process, and wg0 its session and its fast path.
keeps_running() {
    local unit=$1 before
    state() { property "$unit" MainPID && wg show wg0 latest-handshakes | head -1; }
    before=$(state)
    "${@:2}" >/dev/null
    reaches 10.0.0.2
    equal "$(state) $(property "$unit" ActiveState)" "$before active"
    is_accelerated wg0
}
