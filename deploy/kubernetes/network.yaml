# Every pod may look up names. Whatever the policies below do not add is denied.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: default
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: coordinator
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: coordinator}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {sidework/client: "true"}
      ports: [{port: 7433}]
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: runner}
        - podSelector:
            matchLabels: {app.kubernetes.io/name: subagent}
      ports: [{port: 7434}]
    - from:
        - namespaceSelector:
            matchLabels: {sidework/metrics: "true"}
      ports: [{port: 9464}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: runner}
      ports: [{port: 7435}]
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: subagent}
      ports: [{port: 7436}]
    # PostgreSQL, wherever it is.
    - ports: [{port: 5432}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: subagent
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: subagent}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: coordinator}
      ports: [{port: 7436}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: coordinator}
      ports: [{port: 7434}]
    # PostgreSQL and model providers.
    - ports: [{port: 5432}, {port: 443}]
---
# Commands share their runner's network, so this is also all that they can reach.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: runner
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: runner}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: coordinator}
      ports: [{port: 7435}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: coordinator}
      ports: [{port: 7434}]
    # Git hosts and package registries, but no private network and no cloud's metadata service.
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 168.63.129.16/32, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports: [{port: 22}, {port: 80}, {port: 443}]
