# angristan/wireguard-install. It has no rule for replies over IPv6, so that one is the operator's.
iptables-nft -I INPUT -p udp --dport 51820 -j ACCEPT
for ipt in iptables-nft ip6tables-nft; do
    $ipt -I FORWARD -i wan0 -o $wg -j ACCEPT
    $ipt -I FORWARD -i $wg -j ACCEPT
    $ipt -t nat -A POSTROUTING -o wan0 -j MASQUERADE
done
