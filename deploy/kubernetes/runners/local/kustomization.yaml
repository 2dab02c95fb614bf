# One tenant's runners. For another tenant, copy this folder and replace `local` in its three places.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
nameSuffix: -local
labels:
  - pairs: {sidework/tenant: local}
    includeSelectors: true
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata: {name: runner}
      spec:
        template:
          spec:
            volumes: [{name: tls, secret: {secretName: runner-local}}]
