# Puts Tightwire in BoringTun's place in Kilo's manifests/kilo-k3s-userspace.yaml, which already
# passes --create-interface=false and shares /var/run/wireguard. docs/guides/kubernetes.md says what
# has been tested.
#
#   kubectl --namespace kube-system patch daemonset kilo --patch-file kilo-sidecar.yaml

spec:
  template:
    spec:
      containers:
        - name: boringtun
          $patch: delete
        - name: tightwire
          image: localhost/tightwire:latest
          imagePullPolicy: IfNotPresent
          args: [device, kilo0, --ports, auto]
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            seccompProfile:
              type: RuntimeDefault
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW, BPF, PERFMON, IPC_LOCK]
          # There is no liveness probe. Its SIGTERM would delete the device, whose index Kilo keeps.
          # The gateway's own watchdog ends a hung process, and leaves the device.
          readinessProbe:
            exec: {command: [tightwire, health, kilo0]}
            timeoutSeconds: 6
          volumeMounts:
            - {name: wireguard, mountPath: /run/wireguard}
            - {name: tightwire-run, mountPath: /run/tightwire}
            - {name: tun, mountPath: /dev/net/tun}
      volumes:
        - name: tightwire-run
          emptyDir: {medium: Memory}
        - name: tun
          hostPath: {path: /dev/net/tun, type: CharDevice}
