apiVersion: v1
kind: Namespace
metadata:
  name: sidework
  labels:
    # Not `restricted`: a runner is root, so that its commands can be another user.
    pod-security.kubernetes.io/enforce: baseline
