apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: runner
spec:
  replicas: 2
  serviceName: runner
  podManagementPolicy: Parallel
  # Replacing a pod loses its running commands, so drain it and then delete it yourself.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app.kubernetes.io/name: runner}
  template:
    metadata:
      labels: {app.kubernetes.io/name: runner}
      annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Root, so that it can start commands as a user who cannot read its key or its records.
      # No fsGroup, which would open both to that group.
      securityContext:
        runAsUser: 0
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # A new volume belongs to root.
        - name: workspace
          image: sidework
          command: [chown, "10001:10001", /workspace]
          resources:
            limits: {cpu: 100m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: workspace, mountPath: /workspace}
      containers:
        - name: runner
          image: sidework
          args: [serve, runner]
          env:
            - {name: SIDEWORK_STATE_DIR, value: /var/lib/runner}
            - {name: SIDEWORK_RUNNER_USER, value: "10001:10001"}
            - {name: SIDEWORK_CLUSTER_CREDENTIALS, value: /etc/sidework/tls}
            - {name: SIDEWORK_CLUSTER_COORDINATORS, value: "coordinator:7434"}
            - {name: SIDEWORK_LOG_FORMAT, value: json}
            - name: SIDEWORK_RUNNER_TENANT
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['sidework/tenant']"}
          ports:
            - {name: cluster, containerPort: 7435}
          # No liveness probe: it would kill the commands whenever the coordinators are out of reach.
          readinessProbe:
            exec: {command: [sidework, health]}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {cpu: "4", memory: 8Gi, ephemeral-storage: 10Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN, KILL, SETGID, SETUID]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/runner}
            - {name: workspace, mountPath: /workspace}
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /etc/sidework/tls, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: tls, secret: {secretName: runner, defaultMode: 0400}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        # Room for `output.max_total`.
        resources: {requests: {storage: 12Gi}}
    - metadata: {name: workspace}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 20Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: runner
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: runner}
  ports:
    - {name: cluster, port: 7435}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: runner
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: runner}
