apiVersion: apps/v1
kind: Deployment
metadata: { name: rollcast-env-server }
spec:
  replicas: 8
  selector:
    matchLabels: { app: rollcast-env-server }
  template:
    metadata:
      labels: { app: rollcast-env-server }
    spec:
      containers:
        - name: env-server
          image: rollcast-env-server
          args: [env-server]
          resources:
            requests: { cpu: "1", memory: 256Mi }
            limits: { memory: 1Gi }
          volumeMounts:
            - { name: key, mountPath: /keys, readOnly: true }
      volumes:
        - { name: key, secret: { secretName: rollcast-key, defaultMode: 0440 } }
