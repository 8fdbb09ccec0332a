# Nyr/wireguard-install, which translates to a fixed address.
unit() {
    $1 -t nat -A POSTROUTING -s $2 ! -d $2 -j SNAT --to $3
    $1 -I FORWARD -s $2 -j ACCEPT
    $1 -I FORWARD -m state --state RELATED,ESTABLISHED -j ACCEPT
}
iptables-nft -I INPUT -p udp --dport 51820 -j ACCEPT
unit iptables-nft $net 203.0.113.2
unit ip6tables-nft $net6 2001:db8:f::2
