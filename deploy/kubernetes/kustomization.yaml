# Make the key's Secret first, so that no key is ever kept beside these files:
#   rollcast keygen run.key && kubectl create secret generic rollcast-key --from-file=run.key
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [learner.yaml, inference.yaml, env-server.yaml]

images: # set newName to where you pushed them
  - { name: rollcast-torch, newTag: 0.1.0 }
  - { name: rollcast-env-server, newTag: 0.1.0 }

configMapGenerator:
  - name: rollcast-run
    files: [run.toml]
  - name: rollcast-flags
    literals:
      - ROLLCAST_LEARNER=rollcast-learner:5555
      - ROLLCAST_KEY=/keys/run.key
      - ROLLCAST_HTTP=0.0.0.0:8080
      - ROLLCAST_LOG_FORMAT=json

patches:
  - { path: pod.yaml, target: { kind: Deployment } }
  - { path: pod.yaml, target: { kind: Job } }
