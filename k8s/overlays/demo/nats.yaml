# For the demo only: no authentication, and the streams go when the pod does.
apiVersion: v1
kind: Service
metadata:
  name: nats
spec:
  selector: {app.kubernetes.io/name: nats}
  ports:
    - port: 4222
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: nats
data:
  # By default JetStream acknowledges a write before it is on disk. Needs nats-server 2.10 or later.
  nats.conf: |
    jetstream {
      sync_interval: always
    }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nats
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: nats}
  template:
    metadata:
      labels: {app.kubernetes.io/name: nats}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: nats
          image: nats:2.11-alpine
          args: [-js, --store_dir, /data, --config, /etc/nats/nats.conf]
          readinessProbe:
            tcpSocket: {port: 4222}
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /etc/nats, readOnly: true}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: config, configMap: {name: nats}}
