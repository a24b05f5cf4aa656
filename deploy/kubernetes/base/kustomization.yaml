apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [learner.yaml, inference.yaml, env-server.yaml]

labels:
  - { pairs: { app.kubernetes.io/part-of: rollcast }, includeTemplates: true }

configMapGenerator:
  - name: rollcast-flags
    literals:
      - ROLLCAST_LEARNER=rollcast-learner:5555
      - ROLLCAST_KEY=/keys/run.key
      - ROLLCAST_HTTP=0.0.0.0:8080
      - ROLLCAST_LOG_FORMAT=json
      - HOME=/tmp

patches:
  - { path: pod.yaml, target: { kind: Deployment|StatefulSet } }
