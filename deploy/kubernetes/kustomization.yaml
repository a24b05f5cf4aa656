# One run, in the namespace that you apply it to. docs/kubernetes.md has the commands.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [base]

components: [] # any of the folders in components/, such as components/monitoring

images: # set newName to where you pushed them
  - { name: rollcast-torch, newTag: 0.1.0 }
  - { name: rollcast-env-server, newTag: 0.1.0 }
  - { name: rollcast-own-env, newTag: 0.1.0 }

configMapGenerator:
  - name: rollcast-run
    files: [run.toml]
