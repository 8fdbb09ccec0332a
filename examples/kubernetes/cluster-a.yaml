# Cluster A's end of a link between two clusters. cluster-b.yaml is the other end.
#
#   cluster A ---------- gateway node A ---------- gateway node B ---------- cluster B
#   pods 10.1.0.0/16     203.0.113.2               203.0.113.34              pods 10.2.0.0/16
#
# docs/guides/kubernetes.md has the steps, including the Secret, which no file should hold.

apiVersion: v1
kind: ConfigMap
metadata:
  name: tightwire
data:
  link0.toml: |
    [interface]
    private_key_file = "/etc/tightwire-key/private.key"
    listen_port = 51820

    [dataplane]
    ports = "auto"

    [metrics]
    # The pod has the node's network. Use the node's address to let Prometheus in.
    listen = "127.0.0.1:9586"

    [[peer]]
    name = "cluster-b"
    public_key = "Replace+with+the+public+key+of+cluster+B+00="
    endpoint = "203.0.113.34:51820"
    allowed_ips = ["10.2.0.0/16"]
    persistent_keepalive = 25
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tightwire
spec:
  replicas: 1
  # Two pods cannot share the node's NIC and UDP port.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: tightwire
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tightwire
    spec:
      nodeSelector:
        tightwire-gateway: "true"
      # The fast path needs the node's NICs.
      hostNetwork: true
      automountServiceAccountToken: false
      containers:
        - name: tightwire
          image: localhost/tightwire:latest
          imagePullPolicy: IfNotPresent
          args: [up, /etc/tightwire/link0.toml]
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            seccompProfile:
              type: RuntimeDefault
            capabilities:
              drop: [ALL]
              # NET_ADMIN alone gives the kernel path.
              add: [NET_ADMIN, NET_RAW, BPF, PERFMON, IPC_LOCK]
          # No probe depends on the peer, whose outage a restart of this end would not mend.
          startupProbe:
            httpGet: {host: 127.0.0.1, port: 9586, path: /readyz}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 9586, path: /readyz}
            timeoutSeconds: 6
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 9586, path: /healthz}
            timeoutSeconds: 6
          # There is no CPU limit, since a throttled lane drops packets.
          resources:
            requests: {cpu: "1", memory: 256Mi}
          volumeMounts:
            - {name: config, mountPath: /etc/tightwire, readOnly: true}
            - {name: key, mountPath: /etc/tightwire-key, readOnly: true}
            - {name: run, mountPath: /run}
            - {name: tun, mountPath: /dev/net/tun}
      volumes:
        - name: config
          configMap: {name: tightwire}
        - name: key
          secret: {secretName: tightwire-key, defaultMode: 0400, optional: false}
        # The saved state outlives a crash of the container. It may hold keys, so it stays in memory.
        - name: run
          emptyDir: {medium: Memory}
        - name: tun
          hostPath: {path: /dev/net/tun, type: CharDevice}
