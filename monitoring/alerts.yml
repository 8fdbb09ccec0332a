# Alert rules for Tightwire. List this file under `rule_files` in prometheus.yml.
groups:
  - name: tightwire
    rules:
      # Matches any target that was a gateway within the last day, whatever its job is called.
      - alert: TightwireDown
        expr: up == 0 and on (job, instance) max_over_time(tightwire_info[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway {{ $labels.instance }} does not answer"
          description: "Run `tightwire show` there, and read its log."

      # An idle peer needs no handshake, so only a peer that is being sent traffic counts.
      - alert: TightwirePeerUnreachable
        expr: >-
          time() - wireguard_latest_handshake_seconds > 300
          and rate(wireguard_sent_bytes_total[2m]) > 0
          and on (job, instance) tightwire_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.friendly_name $labels.public_key }} does not answer {{ $labels.interface }} on {{ $labels.instance }}"
          description: "Check its endpoint, both sides' keys and the firewalls between."

      # A few packets say too little about the loss, so the peer must send ten a second.
      - alert: TightwirePeerLoss
        expr: >-
          1 - rate(tightwire_peer_received_packets_total[5m])
          / (rate(tightwire_peer_expected_packets_total[5m]) > 10) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the packets from {{ or $labels.friendly_name $labels.public_key }} to {{ $labels.instance }} are lost"
          description: "Unless `tightwire top` shows drops there, the path loses them. `tightwire ping` tests its MTU."

      # The kernel path is fast enough for a quiet tunnel, and is no fault where it was chosen or
      # where there are no ports. One port's choice does not excuse another's failure.
      - alert: TightwireSlowPath
        expr: >-
          (sum without (path, direction) (rate(tightwire_packets_total{path="kernel"}[5m])) > 1000)
          / sum without (path, direction) (rate(tightwire_packets_total[5m])) > 0.5
          and on (job, instance) (
            max by (job, instance) (tightwire_port_kernel_path_chosen) == 0
            or tightwire_port_path{path="kernel"} == 1 unless ignoring (path) tightwire_port_kernel_path_chosen == 1
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the packets of {{ $labels.interface }} on {{ $labels.instance }} take the kernel path"
          description: "`tightwire show` gives the reason, and `tightwire doctor` the cure."

      - alert: TightwireOffloadUnavailable
        expr: tightwire_offload_unavailable == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot offload flows, so its firewall keeps all traffic slow"
          description: "`tightwire show` says what is missing."

      # The kernel path is fast enough for a quiet tunnel, so the rate must be notable too.
      - alert: TightwireFlowsNotOffloaded
        expr: >-
          rate(tightwire_offload_kernel_packets_total{reason=~"rule|table_full"}[5m]) > 1000
          > ignoring (reason) group_left
          0.5 * sum without (path, direction) (rate(tightwire_packets_total[5m]))
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Most packets of {{ $labels.interface }} on {{ $labels.instance }} take the kernel path: {{ $labels.reason }}"
          description: "`tightwire doctor` names the rule, and `tightwire flows` shows who fills the table."

      - alert: TightwireQueueOverflows
        expr: sum without (queue) (rate(tightwire_queue_rx_overflows_total[2m])) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.port }} on {{ $labels.instance }} loses {{ $value | humanize }} packets a second"
          description: "The gateway does not keep up. `tightwire top` shows the queue and the threads' load."

      - alert: TightwireOverloaded
        expr: rate(tightwire_drops_total{cause=~"overload|lane_queue_full|tx_ring_full|tun_queue_full|udp_queue_full"}[2m]) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.interface }} on {{ $labels.instance }} drops {{ $value | humanize }} packets a second: {{ $labels.cause }}"
          description: "More arrives than the gateway or its outgoing port can carry. `tightwire top` shows the busiest peers."

      - alert: TightwireThreadSaturated
        expr: rate(tightwire_thread_busy_seconds_total[2m]) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.thread }} on {{ $labels.instance }} is {{ $value | humanizePercentage }} busy"
          description: "Give the gateway more CPUs, or choose another `threading`."

      - alert: TightwireHandshakeFlood
        expr: sum without (cause) (rate(tightwire_drops_total{cause=~"cookie_required|rate_limited|handshake_queue_full"}[2m])) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.interface }} on {{ $labels.instance }} turns away {{ $value | humanize }} handshakes a second"
          description: "Sessions that exist go on, but new ones may be slow. Filter the source upstream."

      - alert: TightwireRoutingLoop
        expr: rate(tightwire_drops_total{cause="routing_loop"}[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The route to a peer's endpoint leads into {{ $labels.interface }} on {{ $labels.instance }}"
          description: "Add a route to the endpoint outside the tunnel, or take it out of `allowed_ips`."

      - alert: TightwireSourceNotAllowed
        expr: rate(tightwire_peer_source_not_allowed_total[5m]) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ or $labels.friendly_name $labels.public_key }} sends from outside its allowed IPs to {{ $labels.instance }}"
          description: "`tightwire show` gives the address. If it is this peer's, add it to `allowed_ips`."
