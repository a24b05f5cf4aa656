# A GPU for the learner, and one for each replica. Build the torch image with --build-arg TORCH_SOURCE=.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata: { name: rollcast-learner }
      spec:
        template:
          spec:
            tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
            containers:
              - name: learner
                env: [{ name: ROLLCAST_DEVICE, value: cuda }]
                resources: { limits: { nvidia.com/gpu: 1, memory: 16Gi } }
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: { name: rollcast-inference }
      spec:
        template:
          spec:
            tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
            containers:
              - name: inference
                env: [{ name: ROLLCAST_DEVICE, value: cuda }]
                resources: { limits: { nvidia.com/gpu: 1, memory: 8Gi } }
