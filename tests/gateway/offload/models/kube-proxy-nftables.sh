# kube-proxy 1.33 in nftables mode, with a service that has a node port, and one without endpoints.
nft -f - <<END
table ip kube-proxy {
    set cluster-ips { type ipv4_addr; elements = { $service, $empty }; }
    map firewall-ips { type ipv4_addr . inet_proto . inet_service : verdict; }
    map no-endpoint-nodeports { type inet_proto . inet_service : verdict; }
    map no-endpoint-services {
        type ipv4_addr . inet_proto . inet_service : verdict
        elements = { $empty . 6 . 80 : goto reject-chain }
    }
    map service-ips {
        type ipv4_addr . inet_proto . inet_service : verdict
        elements = { $service . 6 . 80 : goto service-web }
    }
    map service-nodeports {
        type inet_proto . inet_service : verdict
        elements = { 6 . 30080 : goto external-web }
    }
    chain filter-prerouting {
        type filter hook prerouting priority dstnat - 10
        ct state new jump firewall-check
    }
    chain filter-input {
        type filter hook input priority -110
        ct state new jump nodeport-endpoints-check
        ct state new jump service-endpoints-check
    }
    chain filter-forward {
        type filter hook forward priority -110
        ct state new jump service-endpoints-check
        ct state new jump cluster-ips-check
    }
    chain filter-output {
        type filter hook output priority -110
        ct state new jump service-endpoints-check
        ct state new jump firewall-check
    }
    chain nat-prerouting { type nat hook prerouting priority dstnat; jump services; }
    chain nat-output { type nat hook output priority -100; jump services; }
    chain nat-postrouting { type nat hook postrouting priority srcnat; jump masquerading; }
    chain firewall-check { ip daddr . meta l4proto . th dport vmap @firewall-ips; }
    chain service-endpoints-check { ip daddr . meta l4proto . th dport vmap @no-endpoint-services; }
    chain nodeport-endpoints-check {
        fib daddr type local meta l4proto . th dport vmap @no-endpoint-nodeports
    }
    chain cluster-ips-check { ip daddr @cluster-ips reject; }
    chain reject-chain { reject; }
    chain services {
        ip daddr . meta l4proto . th dport vmap @service-ips
        fib daddr type local ip daddr != 127.0.0.0/8 meta l4proto . th dport vmap @service-nodeports
    }
    chain mark-for-masquerade { meta mark set meta mark | 0x4000; }
    chain masquerading {
        meta mark & 0x4000 == 0 return
        meta mark set meta mark ^ 0x4000
        masquerade fully-random
    }
    chain external-web { jump mark-for-masquerade; goto service-web; }
    chain service-web {
        ip daddr $service tcp dport 80 ip saddr != $pods jump mark-for-masquerade
        numgen random mod 1 vmap { 0 : goto endpoint-web }
    }
    chain endpoint-web {
        ip saddr $pod jump mark-for-masquerade
        meta l4proto 6 dnat to $pod:5201
    }
}
END
