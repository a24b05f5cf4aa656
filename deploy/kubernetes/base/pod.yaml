# What every Rollcast pod shares. Its first container is the service.
- op: add
  path: /spec/template/spec/securityContext
  value: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: { type: RuntimeDefault } }
- op: add
  path: /spec/template/spec/enableServiceLinks # they would be read as ROLLCAST_* flags
  value: false
- op: add
  path: /spec/template/spec/automountServiceAccountToken
  value: false
- op: add
  path: /spec/template/spec/volumes/-
  value: { name: key, secret: { secretName: rollcast-key, defaultMode: 0440 } }
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: { name: key, mountPath: /keys, readOnly: true }
- op: add
  path: /spec/template/spec/containers/0/securityContext
  value: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
- op: add
  path: /spec/template/spec/containers/0/envFrom
  value: [{ configMapRef: { name: rollcast-flags } }]
- op: add
  path: /spec/template/spec/containers/0/ports
  value: [{ name: http, containerPort: 8080 }]
- op: add
  path: /spec/template/spec/containers/0/startupProbe
  value: { httpGet: { path: /healthz, port: http }, periodSeconds: 2, failureThreshold: 60 }
- op: add
  path: /spec/template/spec/containers/0/livenessProbe
  value: { httpGet: { path: /healthz, port: http }, periodSeconds: 20, timeoutSeconds: 10, failureThreshold: 6 }
