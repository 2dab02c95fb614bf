# docs/deploy.md lists the Secrets to make first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sidework
resources:
  - namespace.yaml
  - coordinator.yaml
  - subagent.yaml
  - network.yaml
  - runners/local
images:
  # Add a newName for the registry that you pushed it to.
  - name: sidework
    newTag: 0.2.0
configMapGenerator:
  # For the coordinators and subagent services. Runners do not read it, since a change would replace their pods.
  - name: settings
    files: [config.toml]
