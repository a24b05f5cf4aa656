apiVersion: apps/v1
kind: Deployment
metadata: { name: rollcast-env-server }
spec: # with no `replicas`, so that `apply` leaves `scale` alone
  strategy: { type: Recreate } # a rolling update would wait for ever once the run is over
  selector:
    matchLabels: { app: rollcast-env-server }
  template:
    metadata:
      labels: { app: rollcast-env-server }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8080" }
    spec:
      containers:
        - name: env-server
          image: rollcast-env-server
          args: [env-server, --stay]
          readinessProbe: { httpGet: { path: /readyz, port: http }, periodSeconds: 5, timeoutSeconds: 4 }
          resources:
            requests: { cpu: "1", memory: 256Mi }
            limits: { memory: 1Gi }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: {} } # crash records, which must outlive the container
