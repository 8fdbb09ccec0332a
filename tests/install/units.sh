# The package and its units, as an operator meets them. boot.sh runs this under systemd, with the
# name of a boot. Each check starts from what the one before has left.

cd /root
source support.sh

the_package_installs_and_starts_nothing() {
    dpkg --install tightwire.deb >/dev/null
    equal "$(dpkg --verify tightwire)" ""
    equal "$(property tightwire LoadState) $(property tightwire ActiveState)" "loaded inactive"
    equal "$(systemd-analyze verify --man=no tightwire.service tightwire@wg0.service 2>&1)" ""
    systemd-analyze security --threshold=45 tightwire@wg0.service | tail -1
    says "EXIT STATUS" zcat /usr/share/man/man8/tightwire.8.gz
    source /usr/share/bash-completion/completions/tightwire
    COMP_WORDS=(tightwire dem) COMP_CWORD=1
    _tightwire tightwire dem tightwire
    equal "${COMPREPLY[*]}" demo
}

the_demo_runs() {
    tightwire demo
}

a_unit_without_a_file_fails_with_the_cause() {
    fails systemctl start tightwire@none
    logged tightwire@none "there is no /etc/wireguard/none.conf"
    systemctl stop tightwire@none
}

# wg-quick comes later, so that these hooks have to load their modules from within the unit.
hooks_work_and_have_run_when_the_unit_is_ready() {
    lay_cable
    make_tunnel 0 <<'END'
DNS = 10.0.0.2
PreUp = ip link add hook0 type dummy
PostUp = iptables -A FORWARD -i %i -j ACCEPT
PostUp = nft add table inet ours
PostUp = sysctl -qw net.ipv4.ip_forward=1
PostUp = sudo wg set %i fwmark 7
PostUp = sleep 1; touch /etc/hook-ran
PostDown = iptables -D FORWARD -i %i -j ACCEPT; nft delete table inet ours; ip link del hook0
PostDown = rm /etc/hook-ran
END
    # As a web front end leaves it.
    chown nobody /etc/wireguard/wg0.conf
    printf '[dataplane]\nports = ["wan0"]\ninterrupts = "lanes"\n' >>/etc/tightwire/dataplane.toml
    systemctl start tightwire@wg0
    test -e /etc/hook-ran
    equal "$(hook_rules)" 1
    equal "$(wg show wg0 fwmark)" 0x7
    says 10.0.0.2 resolvectl dns wg0
    is_accelerated wg0
    says '"irq"' tightwire show wg0 --json
    eventually reaches 10.0.0.2
}

the_gateway_is_confined() {
    local gateway=/proc/$(property tightwire@wg0 MainPID)
    says Read-only touch "$gateway/root/usr/written"
    says Read-only touch "$gateway/root/root/written"
    says $'Seccomp:\t2' cat "$gateway/status"
}

reload_applies_a_good_file_and_refuses_a_bad_one() {
    local pid=$(property tightwire@wg0 MainPID) key=$(new_public_key)
    add_peer_to wg0 "$key"
    systemctl reload tightwire@wg0
    says "$key" wg show wg0 peers
    echo "Nonsense = 1" >>/etc/wireguard/wg0.conf
    fails systemctl reload tightwire@wg0
    logged tightwire@wg0 Nonsense
    sed -i /Nonsense/d /etc/wireguard/wg0.conf
    equal "$(property tightwire@wg0 MainPID) $(property tightwire@wg0 ActiveState)" "$pid active"
    reaches 10.0.0.2
}

a_restart_keeps_the_session_and_the_unit() {
    keeps_running tightwire@wg0 tightwire restart wg0
    equal "$(hook_rules) $(wg show wg0 fwmark)" "1 0x7"
    equal "$(property tightwire@wg0 WatchdogUSec)" 30s
}

a_restart_of_the_unit_keeps_the_guard() {
    systemctl restart tightwire@wg0
    logged tightwire@wg0 "wg0 has stopped; its routes stay guarded"
    equal "$(hook_rules)" 1
    eventually reaches 10.0.0.2
}

a_crash_loses_no_peer_and_doubles_no_rule() {
    local key=$(new_public_key)
    wg set wg0 peer "$key"
    kill -KILL "$(property tightwire@wg0 MainPID)"
    eventually has_restarted tightwire@wg0 1
    says "$key" wg show wg0 peers
    equal "$(hook_rules)" 1
    is_accelerated wg0
    eventually reaches 10.0.0.2
}

the_watchdog_replaces_a_frozen_gateway_and_spares_a_live_one() {
    local fed=$(property tightwire@wg0 WatchdogTimestampMonotonic)
    is_fed_again() { (($(property tightwire@wg0 WatchdogTimestampMonotonic) > fed)); }
    eventually is_fed_again
    kill -STOP "$(property tightwire@wg0 MainPID)"
    eventually has_restarted tightwire@wg0 2
    logged tightwire@wg0 "Watchdog timeout"
    eventually reaches 10.0.0.2
}

a_stop_removes_everything() {
    systemctl stop tightwire@wg0
    equal "$(property tightwire@wg0 Result) $(hook_rules)" "success 0"
    fails test -e /etc/hook-ran
    fails ip link show wg0
    equal "$(ip route show table all root 10.0.0.0/24)" ""
}

it_takes_over_from_wg_quick_and_hands_back() {
    systemctl start wg-quick@wg0
    systemctl start tightwire@wg0
    equal "$(property wg-quick@wg0 ActiveState) $(hook_rules)" "inactive 1"
    is_accelerated wg0
    eventually reaches 10.0.0.2
    systemctl start wg-quick@wg0
    equal "$(property tightwire@wg0 ActiveState) $(hook_rules)" "inactive 1"
    says wireguard ip -details link show wg0
    eventually reaches 10.0.0.2
}

a_second_instance_runs_and_is_told_how_to_share_the_nic() {
    make_tunnel 1 <<<"SaveConfig = true"
    systemctl start tightwire@wg0
    systemctl start tightwire@wg1
    logged tightwire@wg1 "tightwire@wg0.service is using /etc/tightwire/dataplane.toml"
    eventually reaches 10.0.1.2
}

a_stop_saves_the_configuration() {
    local key=$(new_public_key)
    wg set wg1 peer "$key"
    systemctl stop tightwire@wg0 tightwire@wg1
    says "$key" cat /etc/wireguard/wg1.conf
}

one_process_runs_and_reloads_both_tunnels() {
    ln -s /etc/wireguard/wg0.conf /etc/tightwire/
    (umask 077 && tightwire import /etc/wireguard/wg1.conf >/etc/tightwire/wg1.toml)
    systemctl start tightwire
    is_accelerated wg0
    is_accelerated wg1
    eventually reaches 10.0.0.2
    eventually reaches 10.0.1.2
    local key=$(new_public_key)
    add_peer_to wg0 "$key"
    systemctl reload tightwire
    says "$key" wg show wg0 peers
    printf '[interface]\nprivate_key = "%s"\n' "$(wg genkey)" >/etc/tightwire/new.toml
    keeps_running tightwire systemctl reload tightwire
    is_accelerated new
    keeps_running tightwire tightwire restart
    rm /etc/tightwire/new.toml
    systemctl reload tightwire
    fails ip link show new
}

a_stopped_toml_tunnel_stays_guarded_until_down() {
    systemctl stop tightwire
    fails ip link show wg0
    says unreachable ip route show table all root 10.0.1.0/24
    tightwire down wg1
    equal "$(ip route show table all root 10.0.1.0/24)" ""
}

rarer_hooks_work_with_the_manuals_cures() {
    make_tunnel 2 <<'END'
PreUp = modprobe vxlan
PreUp = systemd-run --wait ip netns add hooked
END
    fails systemctl start tightwire@wg2
    logged tightwire@wg2 "Operation not permitted"
    systemctl stop tightwire@wg2
    printf '[Service]\nCapabilityBoundingSet=CAP_SYS_MODULE\nSystemCallFilter=@module\n' |
        install -D -m 644 /dev/stdin /run/systemd/system/tightwire@wg2.service.d/override.conf
    systemctl daemon-reload
    systemctl start tightwire@wg2
    ip netns exec hooked true
    systemctl stop tightwire@wg2
}

both_units_are_enabled_for_the_next_boot() {
    systemctl --quiet enable wg-quick@wg0 tightwire@wg0
}

at_boot_it_wins_over_wg_quick() {
    equal "$(property tightwire@wg0 ActiveState) $(property wg-quick@wg0 ActiveState)" "active inactive"
    eventually reaches 10.0.0.2
}

an_upgrade_keeps_the_tunnel_and_the_settings() {
    keeps_running tightwire@wg0 dpkg --install tightwire.deb
    equal "$(property tightwire@wg0 NeedDaemonReload)" no
    # The old program's file has been deleted.
    equal "$(readlink "/proc/$(property tightwire@wg0 MainPID)/exe")" /usr/bin/tightwire
}

down_ends_the_unit_for_good() {
    tightwire down wg0
    eventually says dead property tightwire@wg0 SubState
    equal "$(property tightwire@wg0 Result)" success
}

a_purge_leaves_only_the_operators_files() {
    systemctl --quiet disable tightwire@wg0
    dpkg --purge tightwire &>/dev/null
    equal "$(property tightwire LoadState)" not-found
    equal "$(echo /etc/tightwire/*)" "/etc/tightwire/wg0.conf /etc/tightwire/wg1.toml"
}

first_boot=(
    the_package_installs_and_starts_nothing
    the_demo_runs
    a_unit_without_a_file_fails_with_the_cause
    hooks_work_and_have_run_when_the_unit_is_ready
    the_gateway_is_confined
    reload_applies_a_good_file_and_refuses_a_bad_one
    a_restart_keeps_the_session_and_the_unit
    a_restart_of_the_unit_keeps_the_guard
    a_crash_loses_no_peer_and_doubles_no_rule
    the_watchdog_replaces_a_frozen_gateway_and_spares_a_live_one
    a_stop_removes_everything
    it_takes_over_from_wg_quick_and_hands_back
    a_second_instance_runs_and_is_told_how_to_share_the_nic
    a_stop_saves_the_configuration
    one_process_runs_and_reloads_both_tunnels
    a_stopped_toml_tunnel_stays_guarded_until_down
    rarer_hooks_work_with_the_manuals_cures
    both_units_are_enabled_for_the_next_boot
)
second_boot=(
    at_boot_it_wins_over_wg_quick
    an_upgrade_keeps_the_tunnel_and_the_settings
    down_ends_the_unit_for_good
    a_purge_leaves_only_the_operators_files
)

mkdir -p /run/netns
ln -s /root/far /run/netns/far
echo "systemd is $(systemctl is-system-running --wait || true)"
declare -n checks=$1
run_checks "${checks[@]}"
