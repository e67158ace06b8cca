# Replicas, each a pod with the whole model. For GPUs, take the CUDA image and add nvidia.com/gpu to the limits.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-shard
spec:
  replicas: 2
  selector:
    matchLabels: {app: tokenloom-shard}
  template:
    metadata:
      labels: {app: tokenloom-shard, tokenloom: shard}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: shard
          image: tokenloom:cpu
          args: [shard, --hostname, 0.0.0.0, --grpc-port, "3001"]
          envFrom:
            - configMapRef: {name: tokenloom}
            - secretRef: {name: tokenloom, optional: true}
          ports:
            - {name: grpc, containerPort: 3001}
          startupProbe: # 30 minutes to download and load
            grpc: {port: 3001}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            grpc: {port: 3001}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe: # 10 minutes, since the launcher restarts the ranks itself
            grpc: {port: 3001}
            timeoutSeconds: 5
            failureThreshold: 60
          resources:
            limits: {cpu: "2", memory: 4Gi} # threads and the cache are sized from these
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}} # for NCCL
