apiVersion: v1
kind: Service
metadata: { name: rollcast-serve }
spec:
  selector: { app: rollcast-serve }
  sessionAffinity: ClientIP # a session's memory is in one pod
  ports: [{ name: http, port: 8080 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: rollcast-serve }
spec: # callers come from anywhere, and must have the token
  podSelector:
    matchLabels: { app: rollcast-serve }
  ingress: [{ ports: [{ port: 8080 }] }]
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: rollcast-serve }
spec:
  selector:
    matchLabels: { app: rollcast-serve }
  template:
    metadata:
      labels: { app: rollcast-serve, app.kubernetes.io/part-of: rollcast }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8080" }
    spec:
      securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: { type: RuntimeDefault } }
      enableServiceLinks: false # they would be read as ROLLCAST_* flags
      automountServiceAccountToken: false
      affinity: # the run's volume can be on only one node
        podAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                labelSelector: { matchLabels: { app: rollcast-learner } }
                topologyKey: kubernetes.io/hostname
      containers:
        - name: serve
          image: rollcast-torch
          args: [serve, /runs/run, --watch, --token, /token/token, --trust] # the code is named to the learner
          envFrom: [{ configMapRef: { name: rollcast-flags } }]
          ports: [{ name: http, containerPort: 8080 }]
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
          startupProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 2, failureThreshold: 60 }
          livenessProbe: { httpGet: { path: /healthz, port: http }, periodSeconds: 20, timeoutSeconds: 10 }
          readinessProbe: { httpGet: { path: /readyz, port: http }, periodSeconds: 5, timeoutSeconds: 4 }
          lifecycle: # until the Service has stopped sending callers here
            preStop: { exec: { command: [sleep, "5"] } }
          resources:
            requests: { cpu: "1", memory: 512Mi }
            limits: { memory: 2Gi }
          volumeMounts:
            - { name: runs, mountPath: /runs, readOnly: true }
            - { name: token, mountPath: /token, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: runs, persistentVolumeClaim: { claimName: runs-rollcast-learner-0 } }
        - { name: token, secret: { secretName: rollcast-token, defaultMode: 0440 } }
        - { name: tmp, emptyDir: {} }
