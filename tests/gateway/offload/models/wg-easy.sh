# wg-easy 15's default hooks. Its image selects legacy iptables. The policy is the host's.
hook() {
    $1 -w -t nat -A POSTROUTING -s $2 -o wan0 -j MASQUERADE
    $1 -w -A INPUT -p udp -m udp --dport 51820 -j ACCEPT
    $1 -w -A FORWARD -i $wg -j ACCEPT
    $1 -w -A FORWARD -o $wg -j ACCEPT
    $1 -w -P FORWARD DROP
}
hook iptables-legacy $net
hook ip6tables-legacy $net6
