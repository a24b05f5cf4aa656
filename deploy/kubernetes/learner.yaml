apiVersion: v1
kind: PersistentVolumeClaim
metadata: { name: rollcast-runs }
spec:
  accessModes: [ReadWriteOnce]
  resources: { requests: { storage: 10Gi } }
---
apiVersion: v1
kind: Service
metadata: { name: rollcast-learner }
spec:
  clusterIP: None
  publishNotReadyAddresses: true # the learner is not ready until workers have reached it
  selector: { app: rollcast-learner }
  ports:
    - { name: workers, port: 5555 }
    - { name: http, port: 8080 }
---
apiVersion: batch/v1
kind: Job
metadata: { name: rollcast-learner }
spec:
  backoffLimit: 10
  podReplacementPolicy: Failed # never two learners on one folder
  template:
    metadata:
      labels: { app: rollcast-learner }
    spec:
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 120
      containers:
        - name: learner
          image: rollcast-torch
          args: [learner, --config, /config/run.toml, --out, /runs/run, --bind, "0.0.0.0:5555"]
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { memory: 8Gi }
          volumeMounts:
            - { name: runs, mountPath: /runs }
            - { name: config, mountPath: /config, readOnly: true }
            - { name: key, mountPath: /keys, readOnly: true }
        - name: evaluator
          image: rollcast-torch
          args: [eval, /runs/run, --watch, --log-format, json]
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 2Gi }
          volumeMounts:
            - { name: runs, mountPath: /runs }
      volumes:
        - { name: runs, persistentVolumeClaim: { claimName: rollcast-runs } }
        - { name: config, configMap: { name: rollcast-run } }
        - { name: key, secret: { secretName: rollcast-key, defaultMode: 0440 } }
