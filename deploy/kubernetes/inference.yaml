apiVersion: apps/v1
kind: Deployment
metadata: { name: rollcast-inference }
spec:
  replicas: 1
  selector:
    matchLabels: { app: rollcast-inference }
  template:
    metadata:
      labels: { app: rollcast-inference }
    spec:
      containers:
        - name: inference
          image: rollcast-torch
          args: [inference]
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 2Gi }
          volumeMounts:
            - { name: key, mountPath: /keys, readOnly: true }
      volumes:
        - { name: key, secret: { secretName: rollcast-key, defaultMode: 0440 } }
