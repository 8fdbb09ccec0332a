# The guest's job: runs each line that arrives on the serial port, and prints its exit status.

# Arguments: TUNNEL LAN_PORT LAN_ADDRESS WAN_PORT WAN_ADDRESS
set_up() {
    tunnel=$1 lan=$2 wan=$4 daemon=
    ip address add "$3" dev "$lan" && ip link set "$lan" up &&
        ip address add "$5" dev "$wan" && ip link set "$wan" up
}

# Argument: the far LAN's prefix
start_kernel() {
    ip link add "$tunnel" type wireguard && wg setconf "$tunnel" /results/tunnel &&
        ip link set "$tunnel" up && ip route add "$1" dev "$tunnel"
}

# Argument: the binary's number
start_tightwire() {
    tightwire=/tmp/tightwire-$1
    install -m 600 /results/tunnel "/tmp/$tunnel.toml" || return
    "$tightwire" up "/tmp/$tunnel.toml" >/tmp/log 2>&1 &
    daemon=$!
    until "$tightwire" show "$tunnel" >/dev/null 2>&1; do
        kill -0 $daemon || { cat /tmp/log; return 1; }
        sleep 0.1
    done
}

tear_down() {
    if [ -n "$daemon" ]; then
        "$tightwire" down "$tunnel" && wait $daemon || return
    else
        ip link delete "$tunnel" || return
    fi
    for port in "$lan" "$wan"; do ip link set "$port" down && ip address flush "$port"; done
    nft flush ruleset
}

# Argument: the instructions between samples, since the guest's clock advances by a nanosecond for
# each instruction. perf acknowledges `enable` when it is recording.
start_perf() {
    perf record --quiet -B -N --no-bpf-event -a -e cpu-clock -c "$1" -m 2048 -o /tmp/perf.data \
        --delay -1 --control fifo:/tmp/control,/tmp/ack &
    perf=$!
    echo enable >/tmp/control && read -r _ </tmp/ack
}

# The files are written to /tmp first, because many small writes to /results are slow.
stop_perf() {
    kill -INT $perf
    wait $perf
    perf script -i /tmp/perf.data -F comm,ip,sym --kallsyms /dev/null >/tmp/samples &&
        cat /proc/kallsyms >/tmp/kallsyms && cp /tmp/samples /tmp/kallsyms /results/
}

stty raw -echo
cp /results/tightwire-* /tmp/ && mkfifo /tmp/control /tmp/ack &&
    echo 1 >/proc/sys/net/ipv4/ip_forward
while printf '\nexit status: %s\n' $? && read -r line; do
    eval "$line" </dev/null
done
