# Two learners with a GPU each, and a GPU for each replica.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components: [../gpu, ../learners]
patches:
  - target: { kind: StatefulSet }
    patch: |
      - { op: replace, path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu, value: 2 }
