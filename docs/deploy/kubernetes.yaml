# Three nodes in one cluster. docs/deploying.md makes the Secret and the ConfigMap that they mount.
apiVersion: v1
kind: Service
metadata:
  name: quotamesh-peers
spec:
  clusterIP: None
  # No node is ready until the founders have met, so their names must resolve before then.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: quotamesh }
  ports:
    - { name: mesh, port: 7403, protocol: UDP }
    - { name: admin, port: 7402 }
---
apiVersion: v1
kind: Service
metadata:
  name: quotamesh
spec:
  selector: { app.kubernetes.io/name: quotamesh }
  ports:
    - { name: http, port: 7400 }
    - { name: grpc, port: 7401, appProtocol: kubernetes.io/h2c }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: quotamesh
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: quotamesh }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: quotamesh
spec:
  serviceName: quotamesh-peers
  replicas: 3
  # Started in order, the first pod would wait for ever for the other founders.
  podManagementPolicy: Parallel
  # In a rolling update, lets a node renew its lease before the next one stops.
  minReadySeconds: 10
  selector:
    matchLabels: { app.kubernetes.io/name: quotamesh }
  template:
    metadata:
      labels: { app.kubernetes.io/name: quotamesh }
    spec:
      automountServiceAccountToken: false
      # They would add QUOTAMESH_* variables of their own.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 50
      securityContext:
        runAsNonRoot: true
        runAsUser: 7400
        runAsGroup: 7400
        fsGroup: 7400
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: quotamesh }
      containers:
        - name: quotamesh
          image: quotamesh:0.1.0 # Replace it with the image that you pushed.
          env:
            - name: QUOTAMESH_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            - { name: QUOTAMESH_REGION, value: local }
            - { name: QUOTAMESH_ADVERTISE, value: "$(QUOTAMESH_NAME).quotamesh-peers:7403" }
            - name: QUOTAMESH_SEEDS
              value: quotamesh-0.quotamesh-peers:7403,quotamesh-1.quotamesh-peers:7403,quotamesh-2.quotamesh-peers:7403
            - { name: QUOTAMESH_SECRET_FILE, value: /etc/quotamesh/secrets/mesh.secret }
            - { name: QUOTAMESH_TOKENS_FILE, value: /etc/quotamesh/secrets/tokens.toml }
            - { name: QUOTAMESH_LIMITS, value: /etc/quotamesh/limits/limits.toml }
            - { name: QUOTAMESH_LOG_FORMAT, value: json }
          ports:
            - { name: http, containerPort: 7400 }
            - { name: grpc, containerPort: 7401 }
            - { name: admin, containerPort: 7402 }
            - { name: mesh, containerPort: 7403, protocol: UDP }
          # Loading millions of keys takes a while.
          startupProbe: { httpGet: { path: /healthz, port: admin }, periodSeconds: 2, failureThreshold: 150 }
          readinessProbe: { httpGet: { path: /readyz, port: admin }, periodSeconds: 2, timeoutSeconds: 2 }
          livenessProbe: { httpGet: { path: /healthz, port: admin }, timeoutSeconds: 5, failureThreshold: 6 }
          lifecycle:
            # Lets the Service stop sending requests first.
            preStop: { exec: { command: [sleep, "5"] } }
          resources:
            requests: { cpu: 500m, memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/quotamesh }
            - { name: secrets, mountPath: /etc/quotamesh/secrets, readOnly: true }
            - { name: limits, mountPath: /etc/quotamesh/limits, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: secrets, secret: { secretName: quotamesh, defaultMode: 288 } } # 0440
        - { name: limits, configMap: { name: quotamesh-limits } }
        - { name: tmp, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 10Gi }
