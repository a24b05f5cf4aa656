# A pod for copying a run's folder out, after the run has been torn down. It is no part of the kustomization.
apiVersion: v1
kind: Pod
metadata: { name: rollcast-results }
spec:
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  securityContext: { runAsNonRoot: true, runAsUser: 1000, seccompProfile: { type: RuntimeDefault } }
  containers:
    - name: results
      image: python:3.11.11-slim-bookworm
      command: [sleep, infinity]
      securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
      volumeMounts: [{ name: runs, mountPath: /runs, readOnly: true }]
  volumes:
    - { name: runs, persistentVolumeClaim: { claimName: runs-rollcast-learner-0 } }
