# weirgate as a native sidecar (Kubernetes 1.29 or later): it starts before the application and stops after it.
#   kubectl apply -f kubernetes.yaml
#   kubectl exec -it deploy/orders -c weirgate -- weirgate top
apiVersion: v1
kind: ConfigMap
metadata:
  name: orders-weirgate
data:
  # An edit applies without a restart, as soon as the kubelet has updated the volume.
  weirgate.toml: |
    listen = "0.0.0.0:8080"
    upstream = "127.0.0.1:3000"
    trusted_proxies = ["10.0.0.0/8"]  # narrow this to your ingress
    exempt = [{ path = "/healthz" }]  # the application's readiness probe
    max_memory = "128MiB"

    # Each pod counts alone. For one quota over all replicas, name a store:
    # [store]
    # url = "redis://valkey:6379"
    # prefix = "orders:"

    [metrics]
    listen = "0.0.0.0:9464"

    [log]
    format = "json"

    [policy.api]
    limit = ["20/s", "1000/h"]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
spec:
  replicas: 1
  selector:
    matchLabels: { app: orders }
  template:
    metadata:
      labels: { app: orders }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      securityContext:
        fsGroup: 65532
      initContainers:
        - name: weirgate
          image: weirgate:0.2.0 # built from the Dockerfile beside this file
          restartPolicy: Always # what makes it a sidecar
          args: [--config, /etc/weirgate/weirgate.toml]
          ports:
            - { name: http, containerPort: 8080 }
            - { name: metrics, containerPort: 9464 }
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 2
          resources:
            requests: { cpu: 100m, memory: 64Mi }
            limits: { memory: 384Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            # The whole folder: a subPath is never updated.
            - { name: settings, mountPath: /etc/weirgate, readOnly: true }
            - { name: state, mountPath: /var/lib/weirgate }
      containers:
        - name: orders
          image: orders:1.0.0 # your application, on 127.0.0.1:3000 so that nobody can go round weirgate
          # Through weirgate, since the kubelet cannot reach loopback. It gets 502 until the application listens.
          readinessProbe:
            httpGet: { path: /healthz, port: 8080 }
            periodSeconds: 2
          lifecycle:
            # It is stopped first, and must serve until the Service has dropped the pod. Needs 1.30.
            preStop:
              sleep: { seconds: 5 }
      volumes:
        - name: settings
          configMap: { name: orders-weirgate }
        # Keeps quotas over a container's restart. To keep them over a new pod too, use a store or a persistent volume.
        - name: state
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: orders
spec:
  selector: { app: orders }
  ports:
    - { name: http, port: 80, targetPort: 8080 }
