apiVersion: apps/v1
kind: Deployment
metadata:
  name: subagent
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: subagent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: subagent}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: subagent}
      containers:
        - name: subagent
          image: sidework
          args: [serve, subagent]
          envFrom:
            - secretRef: {name: providers, optional: true}
          env:
            - {name: SIDEWORK_CONFIG, value: /etc/sidework/settings/config.toml}
            - {name: SIDEWORK_CLUSTER_CREDENTIALS, value: /etc/sidework/tls}
            - {name: SIDEWORK_CLUSTER_COORDINATORS, value: "coordinator:7434"}
            - name: SIDEWORK_STORE_URL
              valueFrom:
                secretKeyRef: {name: database, key: url}
          ports:
            - {name: cluster, containerPort: 7436}
          startupProbe:
            exec: {command: [sidework, health]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            exec: {command: [sidework, health]}
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [sidework, health]}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: "2", memory: 2Gi, ephemeral-storage: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/sidework}
            - {name: settings, mountPath: /etc/sidework/settings, readOnly: true}
            - {name: tls, mountPath: /etc/sidework/tls, readOnly: true}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: settings, configMap: {name: settings}}
        - {name: tls, secret: {secretName: subagent, defaultMode: 0440}}
---
apiVersion: v1
kind: Service
metadata:
  name: subagent
spec:
  selector: {app.kubernetes.io/name: subagent}
  ports:
    - {name: cluster, port: 7436}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: subagent
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: subagent}
