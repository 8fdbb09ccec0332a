# PiVPN, on a host without ufw.
rules() {
    note='-m comment --comment'
    $1 -t nat -I POSTROUTING -s $2 -o wan0 -j MASQUERADE $note wireguard-nat-rule
    $1 -I INPUT 1 -i wan0 -p udp --dport 51820 -j ACCEPT $note wireguard-input-rule
    $1 -I FORWARD 1 -d $2 -i wan0 -o $wg -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT \
        $note wireguard-forward-rule
    $1 -I FORWARD 2 -s $2 -i $wg -o wan0 -j ACCEPT $note wireguard-forward-rule
}
rules iptables-nft $net
rules ip6tables-nft $net6
