# For `promtool test rules`. Beside each series that must raise an alert stands one that must not.
rule_files: [../../../monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'tightwire_info{instance="well"}', values: 1+0x40}
      - {series: 'tightwire_info{instance="ill"}', values: 1+0x40}
      - {series: 'tightwire_info{instance="gone"}', values: 1+0x5 stale}
      - {series: 'up{instance="well"}', values: 1+0x40}
      - {series: 'up{instance="gone"}', values: 1+0x5 0+0x35}
      - {series: 'up{instance="no gateway"}', values: 0+0x40}

      - {series: 'wireguard_latest_handshake_seconds{instance="well",public_key="busy"}', values: 0+60x40}
      - {series: 'wireguard_sent_bytes_total{instance="well",public_key="busy"}', values: 0+9000x40}
      - {series: 'wireguard_latest_handshake_seconds{instance="well",public_key="idle"}', values: 0+0x40}
      - {series: 'wireguard_sent_bytes_total{instance="well",public_key="idle"}', values: 148+0x40}
      - {series: 'wireguard_latest_handshake_seconds{instance="ill",interface="tw0",public_key="k="}', values: 0+0x40}
      - {series: 'wireguard_sent_bytes_total{instance="ill",interface="tw0",public_key="k="}', values: 0+1776x40}

      # The first peer loses 2%, and the second half of its few keepalives.
      - {series: 'tightwire_peer_expected_packets_total{instance="well",public_key="busy"}', values: 0+6000x40}
      - {series: 'tightwire_peer_received_packets_total{instance="well",public_key="busy"}', values: 0+5880x40}
      - {series: 'tightwire_peer_expected_packets_total{instance="well",public_key="idle"}', values: 0+2x40}
      - {series: 'tightwire_peer_received_packets_total{instance="well",public_key="idle"}', values: 0+1x40}
      - {series: 'tightwire_peer_expected_packets_total{instance="ill"}', values: 0+6000x40}
      - {series: 'tightwire_peer_received_packets_total{instance="ill"}', values: 0+5400x40}

      # The path of a tunnel's packets counts, whatever mode its ports have. The packets are below.
      - {series: 'tightwire_port_kernel_path_chosen{instance="well",port="eth0"}', values: 0+0x40}
      - {series: 'tightwire_port_kernel_path_chosen{instance="ill"}', values: 0+0x40}
      - {series: 'tightwire_port_kernel_path_chosen{instance="by choice",port="veth0"}', values: 1+0x40}
      - {series: 'tightwire_packets_total{instance="by choice",path="kernel"}', values: 0+900000x40}
      - {series: 'tightwire_port_path{instance="by choice",port="veth0",path="kernel"}', values: 1+0x40}
      - {series: 'tightwire_port_kernel_path_chosen{instance="mixed",port="veth0"}', values: 1+0x40}
      - {series: 'tightwire_port_kernel_path_chosen{instance="mixed",port="eth0"}', values: 0+0x40}
      - {series: 'tightwire_port_path{instance="mixed",port="eth0",path="kernel"}', values: 1+0x40}
      - {series: 'tightwire_packets_total{instance="mixed",path="kernel"}', values: 0+900000x40}

      - {series: 'tightwire_offload_unavailable{instance="well"}', values: 0+0x40}
      - {series: 'tightwire_offload_unavailable{instance="ill"}', values: 1+0x40}

      # A rule slows a tenth of a busy tunnel and all of a quiet one. Short flows are never offloaded.
      - {series: 'tightwire_packets_total{instance="well",interface="busy",path="fast"}', values: 0+900000x40}
      - {series: 'tightwire_packets_total{instance="well",interface="busy",path="kernel"}', values: 0+100000x40}
      - {series: 'tightwire_offload_kernel_packets_total{instance="well",interface="busy",reason="rule"}', values: 0+100000x40}
      - {series: 'tightwire_packets_total{instance="well",interface="quiet",path="kernel"}', values: 0+6000x40}
      - {series: 'tightwire_offload_kernel_packets_total{instance="well",interface="quiet",reason="rule"}', values: 0+6000x40}
      - {series: 'tightwire_packets_total{instance="no ports",interface="dns",path="kernel"}', values: 0+900000x40}
      - {series: 'tightwire_offload_kernel_packets_total{instance="no ports",interface="dns",reason="new_flow"}', values: 0+900000x40}
      - {series: 'tightwire_packets_total{instance="ill",path="fast"}', values: 0+100000x40}
      - {series: 'tightwire_packets_total{instance="ill",path="kernel"}', values: 0+900000x40}
      - {series: 'tightwire_offload_kernel_packets_total{instance="ill",reason="rule"}', values: 0+900000x40}

      # One burst, and then a restart.
      - {series: 'tightwire_queue_rx_overflows_total{instance="well",queue="0"}', values: 0+0x36 90000 90000 0 0}
      - {series: 'tightwire_queue_rx_overflows_total{instance="ill",queue="0"}', values: 0+400x40}
      - {series: 'tightwire_queue_rx_overflows_total{instance="ill",queue="1"}', values: 0+400x40}

      - {series: 'tightwire_drops_total{instance="well",cause="bad_mac1"}', values: 0+9000x40}
      - {series: 'tightwire_drops_total{instance="well",cause="routing_loop"}', values: 7+0x40}
      - {series: 'tightwire_drops_total{instance="ill",cause="tx_ring_full"}', values: 0+9000x40}
      - {series: 'tightwire_drops_total{instance="ill",cause="cookie_required"}', values: 0+9000x40}
      - {series: 'tightwire_drops_total{instance="ill",cause="routing_loop"}', values: 0+1x40}

      - {series: 'tightwire_thread_busy_seconds_total{instance="well"}', values: 0+50x40}
      - {series: 'tightwire_thread_busy_seconds_total{instance="ill"}', values: 0+58x40}

      - {series: 'tightwire_peer_source_not_allowed_total{instance="well"}', values: 3+0x40}
      - {series: 'tightwire_peer_source_not_allowed_total{instance="ill"}', values: 3+1x40}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="TightwireDown",instance="gone"}', value: 1}
          - {labels: '{alertname="TightwirePeerUnreachable",instance="ill"}', value: 1}
          - {labels: '{alertname="TightwirePeerLoss",instance="ill"}', value: 1}
          - {labels: '{alertname="TightwireSlowPath",instance="ill"}', value: 1}
          - {labels: '{alertname="TightwireSlowPath",instance="mixed"}', value: 1}
          - {labels: '{alertname="TightwireOffloadUnavailable",instance="ill"}', value: 1}
          - {labels: '{alertname="TightwireFlowsNotOffloaded",instance="ill"}', value: 1}
          - {labels: '{alertname="TightwireQueueOverflows",instance="ill"}', value: 1}
          - {labels: '{alertname="TightwireOverloaded",instance="ill"}', value: 1}
          - {labels: '{alertname="TightwireThreadSaturated",instance="ill"}', value: 1}
          - {labels: '{alertname="TightwireHandshakeFlood",instance="ill"}', value: 1}
          - {labels: '{alertname="TightwireRoutingLoop",instance="ill"}', value: 1}
          - {labels: '{alertname="TightwireSourceNotAllowed",instance="ill"}', value: 1}
    alert_rule_test:
      - alertname: TightwirePeerUnreachable
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill, interface: tw0, public_key: k=}
            exp_annotations:
              summary: k= does not answer tw0 on ill
              description: Check its endpoint, both sides' keys and the firewalls between.
