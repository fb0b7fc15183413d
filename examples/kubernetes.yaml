# An SGLang server with eight ranks, one pool of RAM and two drives. docs/kubernetes.md explains each part.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kv-settings
data:
  kv.toml: |
    [host]
    path = "/pool/kvtier"
    capacity = "256GiB"

    [ssd]
    path = ["/nvme0/kv", "/nvme1/kv"]
    capacity = "6TB"
    required = false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  replicas: 1
  strategy:
    type: Recreate # the new pod needs the old one's GPUs
  selector:
    matchLabels: {app: llm}
  template:
    metadata:
      labels: {app: llm}
    spec:
      nodeSelector:
        example.com/local-nvme: "true"
      terminationGracePeriodSeconds: 120
      securityContext:
        seccompProfile:
          # For io_uring: `type: Localhost` and `localhostProfile: with-io-uring.json`.
          type: RuntimeDefault
      containers:
        - name: sglang
          image: example.com/sglang-with-kvtier:1
          command: [bash, -c]
          args:
            - >-
              flags=$(kvtier sglang-flags /etc/kvtier/kv.toml) &&
              eval exec python -m sglang.launch_server --model-path org/name --tp-size 8 --host 0.0.0.0 "$flags"
          ports:
            - containerPort: 30000
          startupProbe:
            httpGet: {path: /health, port: 30000}
            periodSeconds: 10
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: 30000}
            timeoutSeconds: 10
          securityContext:
            capabilities:
              add: [IPC_LOCK]
          resources:
            limits:
              nvidia.com/gpu: 8
              memory: 400Gi # the pool, and the rest for the engine
          volumeMounts:
            - {name: settings, mountPath: /etc/kvtier}
            - {name: pool, mountPath: /pool}
            - {name: shm, mountPath: /dev/shm}
            - {name: nvme0, mountPath: /nvme0}
            - {name: nvme1, mountPath: /nvme1}
      volumes:
        - name: settings
          configMap: {name: kv-settings}
        - name: pool
          emptyDir: {medium: Memory, sizeLimit: 260Gi}
        - name: shm # for the engine's own ranks
          emptyDir: {medium: Memory, sizeLimit: 32Gi}
        - name: nvme0
          hostPath: {path: /mnt/nvme0, type: Directory}
        - name: nvme1
          hostPath: {path: /mnt/nvme1, type: Directory}
