apiVersion: apps/v1
kind: Deployment
metadata:
  name: coordinator
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: coordinator}
    spec:
      automountServiceAccountToken: false
      # A Service's variables could be taken for settings.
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
            matchLabels: {app.kubernetes.io/name: coordinator}
      containers:
        - name: coordinator
          image: sidework
          args: [serve, coordinator]
          env:
            - {name: SIDEWORK_CONFIG, value: /etc/sidework/settings/config.toml}
            - {name: SIDEWORK_SERVER_LISTEN, value: "0.0.0.0:7433"}
            - {name: SIDEWORK_SERVER_TLS_CERT, value: /etc/sidework/public/tls.crt}
            - {name: SIDEWORK_SERVER_TLS_KEY, value: /etc/sidework/public/tls.key}
            - {name: SIDEWORK_CLUSTER_CREDENTIALS, value: /etc/sidework/tls}
            - {name: SIDEWORK_CLUSTER_LISTEN, value: "0.0.0.0:7434"}
            - {name: SIDEWORK_CLUSTER_SUBAGENTS, value: "subagent:7436"}
            - {name: SIDEWORK_METRICS_LISTEN, value: "0.0.0.0:9464"}
            - {name: SIDEWORK_METRICS_PRIVATE_NETWORK, value: "true"}
            - name: SIDEWORK_STORE_URL
              valueFrom:
                secretKeyRef: {name: database, key: url}
          ports:
            - {name: public, containerPort: 7433}
            - {name: cluster, containerPort: 7434}
            - {name: metrics, containerPort: 9464}
          # Kubernetes' gRPC probe cannot speak TLS.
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
            requests: {cpu: 100m, memory: 128Mi}
            limits: {cpu: "2", memory: 1Gi, ephemeral-storage: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/sidework}
            - {name: settings, mountPath: /etc/sidework/settings, readOnly: true}
            - {name: tls, mountPath: /etc/sidework/tls, readOnly: true}
            - {name: public, mountPath: /etc/sidework/public, readOnly: true}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: settings, configMap: {name: settings}}
        - {name: tls, secret: {secretName: coordinator, defaultMode: 0440}}
        - {name: public, secret: {secretName: public, defaultMode: 0440}}
---
apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  selector: {app.kubernetes.io/name: coordinator}
  ports:
    - {name: public, port: 7433}
    - {name: cluster, port: 7434}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: coordinator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: coordinator}
