apiVersion: v1
kind: ServiceAccount
metadata: { name: rollcast-prometheus }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: rollcast-prometheus }
rules:
  - { apiGroups: [""], resources: [pods], verbs: [get, list, watch] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: rollcast-prometheus }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: rollcast-prometheus }
subjects: [{ kind: ServiceAccount, name: rollcast-prometheus }]
---
apiVersion: v1
kind: Service
metadata: { name: rollcast-prometheus }
spec:
  selector: { app: rollcast-prometheus }
  ports: [{ name: web, port: 9090 }]
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: rollcast-prometheus }
spec:
  selector:
    matchLabels: { app: rollcast-prometheus }
  template:
    metadata:
      labels: { app: rollcast-prometheus }
    spec:
      serviceAccountName: rollcast-prometheus
      securityContext: { runAsNonRoot: true, runAsUser: 65534, fsGroup: 65534, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: prometheus
          image: prom/prometheus:v3.5.0
          args: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
          ports: [{ name: web, containerPort: 9090 }]
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
          resources:
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 1Gi }
          volumeMounts:
            - { name: config, mountPath: /etc/prometheus, readOnly: true }
            - { name: rules, mountPath: /etc/rules, readOnly: true }
            - { name: data, mountPath: /prometheus }
      volumes:
        - { name: config, configMap: { name: rollcast-prometheus } }
        - { name: rules, configMap: { name: rollcast-alerts } }
        - { name: data, emptyDir: {} }
