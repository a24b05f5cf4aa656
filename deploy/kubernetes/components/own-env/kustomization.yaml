# Every role runs the image from deploy/own-env.Dockerfile.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - { name: rollcast-torch, newName: rollcast-own-env }
  - { name: rollcast-env-server, newName: rollcast-own-env }
