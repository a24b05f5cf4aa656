# Two learners in the learner's pod. For more, change each 2 here and in ../learner-gpus.
# The shards must be set from a run's start, and any number of learners that divides them can resume it.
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
            containers:
              - name: learner
                command: [torchrun, --nproc-per-node=2, --master-addr=127.0.0.1, --master-port=29500, -m, rollcast]
                env: [{ name: ROLLCAST_SET, value: learner.shards=2 }]
                volumeMounts: [{ name: shm, mountPath: /dev/shm }] # NCCL needs more than a container's 64 MB
            volumes:
              - { name: shm, emptyDir: { medium: Memory } }
