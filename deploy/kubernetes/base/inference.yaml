apiVersion: apps/v1
kind: Deployment
metadata: { name: rollcast-inference }
spec: # with no `replicas`, so that `apply` leaves `scale` alone
  strategy: { type: Recreate } # a rolling update would wait for ever once the run is over
  selector:
    matchLabels: { app: rollcast-inference }
  template:
    metadata:
      labels: { app: rollcast-inference }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8080" }
    spec:
      containers:
        - name: inference
          image: rollcast-torch
          args: [inference, --stay]
          readinessProbe: { httpGet: { path: /readyz, port: http }, periodSeconds: 5, timeoutSeconds: 4 }
          resources:
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 2Gi }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: {} } # crash records, which must outlive the container
