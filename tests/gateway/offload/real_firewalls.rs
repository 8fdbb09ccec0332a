//! Hosts with the real ufw, firewalld and fail2ban.

use tightwire_tests::iperf::IPERF;
use tightwire_tests::network::{Family, LAN, WAN};
use tightwire_tests::offload::Protocol::Tcp;
use tightwire_tests::offload::*;
use tightwire_tests::wait_until;

use super::rule_sets::{CLOSED, assert_fast_to_the_internet, assert_refused, run_model, server};

#[test]
fn ufw_holds_and_what_it_routes_is_fast() {
    let network = server(Family::V4);
    let (services, tunnel) = (Services::new(&network), &network.ours.name);
    // The first lines do what the package's installation would.
    services.run(&format!(
        "cd /usr/share/ufw; cp ufw.conf *.rules /etc/ufw
         for file in before.rules before6.rules; do
             printf '*nat\\n-A POSTROUTING -o {WAN} -j MASQUERADE\\nCOMMIT\\n' >> /etc/ufw/$file
         done
         ufw allow 51820/udp
         ufw limit 22/tcp
         ufw route allow in on {tunnel} out on {WAN} to any port {IPERF}
         ufw route limit in on {tunnel} out on {LAN} to any port 22 proto tcp
         ufw --force enable"
    ));
    let gateway = network.start();
    assert_fast_to_the_internet(&network, &gateway, &Family::BOTH);
    for family in Family::BOTH {
        let (near, far) = network.hosts(family);
        assert_refused(&far, &network.router.host(&network.near, family), CLOSED);
        assert_refused(&near, &far, IPERF);
    }

    // ufw refuses the sixth connection within 30 s, but slows none of those that it has admitted.
    let (near, far) = network.hosts(Family::V4);
    let ssh = || Tcp.dial(&far, &near).port(22);
    let admitted = [(); 5].map(|()| ssh().open());
    wait_for_offload(&gateway, &admitted[0]);
    ssh().assert_refused();
}

#[test]
fn firewalld_holds_and_what_it_forwards_is_fast() {
    let network = server(Family::V6);
    let (services, tunnel) = (Services::new(&network), &network.ours.name);
    let zones = format!(
        r#"cd /etc/firewalld; mkdir -p zones policies
        echo '<zone><interface name="{WAN}"/><port port="51820" protocol="udp"/></zone>' > zones/wan.xml
        echo '<zone><interface name="{tunnel}"/></zone>' > zones/vpn.xml
        echo '<policy target="CONTINUE"><ingress-zone name="vpn"/><egress-zone name="wan"/>
            <port port="{IPERF}" protocol="tcp"/><port port="{IPERF}" protocol="udp"/>
            <masquerade/><rule family="ipv6"><masquerade/></rule></policy>' > policies/out.xml"#
    );
    services.run(&zones);
    services.run(
        r#"echo '<busconfig><listen>unix:path=/run/dbus/system_bus_socket</listen>
            <policy context="default"><allow own="*"/><allow send_destination="*"/>
            <allow receive_sender="*"/></policy></busconfig>' > /run/dbus/bus.conf
        dbus-daemon --config-file /run/dbus/bus.conf --fork
        firewalld --nofork --nopid --log-target console &"#,
    );
    wait_until("firewalld to run", || {
        services.run("firewall-cmd --state || true") == "running\n"
    });
    let gateway = network.start();
    // iperf3 runs over IPv4. Over IPv6, the router would learn the tunnel's MTU for the gateway's
    // address, and apply it to the data messages that it forwards.
    assert_fast_to_the_internet(&network, &gateway, &Family::BOTH);
    for family in Family::BOTH {
        let (near, far) = network.hosts(family);
        assert_refused(&far, &network.router.host(&network.near, family), CLOSED);
        assert_refused(&far, &near, IPERF);
    }

    // A reload replaces every rule, and keeps established connections.
    let internet = network.router.host(&network.near, Family::V4);
    let open = || {
        let connection = Tcp
            .dial(&network.far.host(Family::V4), &internet)
            .port(IPERF)
            .open();
        wait_for_offload(&gateway, &connection);
        connection
    };
    let connection = open();
    services.run("firewall-cmd --reload");
    wait_for_offload(&gateway, &connection);

    let panic = |state| {
        let services = &services;
        move || drop(services.run(&format!("firewall-cmd --panic-{state}")))
    };
    assert_stops_within(NFTABLES_DELAY, open, panic("on"), panic("off"));
}

#[test]
fn a_ban_by_fail2ban_stops_a_running_download() {
    let network = server(Family::V4);
    let services = Services::new(&network);
    run_model(&network, include_str!("models/post-up.sh"));
    // One jail bans a peer's public address, and two ban an address in the tunnel.
    services.run(
        "cd /etc/fail2ban; rm jail.d/*; touch /var/log/test.log
         printf '%s\\n' > jail.local \
             [DEFAULT] 'backend = polling' 'logpath = /var/log/test.log' 'filter =' \
             'failregex = failure from <HOST>' 'ignoreself = false' 'usedns = no' \
             [outer] 'enabled = true' 'action = iptables-allports[name=outer, protocol=udp]' \
             [nftables] 'enabled = true' \
             'action = nftables[type=allports, name=inner, chain_hook=forward]' \
             [legacy] 'enabled = true' \
             'action = iptables-allports[name=inner, chain=FORWARD, iptables=\"iptables-legacy -w\"]'
         fail2ban-client start
         for jail in outer nftables legacy; do fail2ban-client set $jail banip 192.0.2.200; done",
    );
    let gateway = network.start();
    assert_fast_to_the_internet(&network, &gateway, &[Family::V4]);

    let client = network.far.host(Family::V4);
    let internet = network.router.host(&network.near, Family::V4);
    let open = || {
        let connection = Tcp.connect(&client, &internet);
        wait_for_offload(&gateway, &connection);
        connection
    };
    for (jail, address, limit) in [
        (
            "outer",
            network.far.outside(Family::V4).address,
            NFTABLES_DELAY,
        ),
        ("nftables", client.address, NFTABLES_DELAY),
        ("legacy", client.address, LEGACY_DELAY),
    ] {
        let order = |verb| {
            let services = &services;
            move || drop(services.run(&format!("fail2ban-client set {jail} {verb} {address}")))
        };
        assert_stops_within(limit, open, order("banip"), order("unbanip"));
    }
}
