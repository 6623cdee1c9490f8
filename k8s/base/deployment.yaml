# {% capture file %}There is no preStop hook: the process waits by itself, and retires connections meanwhile.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: order-service
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  template:
    spec:
      # Stated here alone; grace/ hands it to the process.
      terminationGracePeriodSeconds: 30
      serviceAccountName: order-service
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {}}
          # Pods that a rollout is about to remove do not count.
          matchLabelKeys: [pod-template-hash]
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {}}
          matchLabelKeys: [pod-template-hash]
      containers:
        - name: service
          image: order-service
          ports:
            - name: http
              containerPort: 8080
            - name: admin
              containerPort: 9090
          envFrom:
            - secretRef:
                name: order-service
          env:
            - name: APP_SHUTDOWN__GRACE_PERIOD
              value: Ns # grace/ replaces the N
            - name: APP_SHUTDOWN__REPORT_PATH
              value: /dev/termination-log
            # With no CPU limit, tokio would start a thread for every core of the node.
            - name: TOKIO_WORKER_THREADS
              value: "4"
          # A process that ends without a report leaves its last log lines instead.
          terminationMessagePolicy: FallbackToLogsOnError
          # Not /readyz, or a long migration would be killed and begun again.
          startupProbe:
            httpGet: {path: /livez, port: admin}
            periodSeconds: 1
            timeoutSeconds: 1
            failureThreshold: 30
          # Quick, because it must notice within `propagation` a pod that leaves by itself.
          # On the traffic port, because GKE's load balancer copies its health check only from there.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 1
            timeoutSeconds: 1
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /livez, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          # No CPU limit: throttling would stretch a shutdown whose budgets are in real time.
          resources:
            requests:
              cpu: 100m
              memory: 64Mi
            limits:
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
#~{% endcapture %}{{ file | replace: "order-service", service | remove: "#~" -}}
