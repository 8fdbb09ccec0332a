# The three PostUp lines of most guides.
iptables-nft -A FORWARD -i $wg -j ACCEPT
iptables-nft -A FORWARD -o $wg -m state --state RELATED,ESTABLISHED -j ACCEPT
iptables-nft -t nat -A POSTROUTING -o wan0 -j MASQUERADE
