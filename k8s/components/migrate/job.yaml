# {% capture file %}Runs before a rollout. kubectl keeps no order by itself: docs/deploy.md has the commands.
apiVersion: batch/v1
kind: Job
metadata:
  name: order-service-migrate
  labels:
    app.kubernetes.io/component: migrate
  annotations:
    argocd.argoproj.io/hook: PreSync
spec:
  backoffLimit: 1
  template:
    # Without the service's label, or the Service and the disruption budget would select it.
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # The schema is left alone if the new version cannot work with the service's settings.
        # With --before-migration, a missing topic of another service is only a warning.
        - name: check
          image: order-service
          args: [check, --before-migration]
          envFrom:
            - secretRef:
                name: order-service
          resources: &resources
            requests:
              cpu: 100m
              memory: 64Mi
            limits:
              memory: 512Mi
          securityContext: &restricted
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      containers:
        - name: migrate
          image: order-service
          args: [migrate]
          envFrom:
            - secretRef:
                name: order-service-migrate
          resources: *resources
          securityContext: *restricted
#~{% endcapture %}{{ file | replace: "order-service", service | remove: "#~" -}}
