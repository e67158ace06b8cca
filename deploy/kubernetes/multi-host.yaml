# One model over several pods, in place of shards.yaml. `replicas` and --nnodes must agree.
# For GPUs, take the CUDA image, and set nvidia.com/gpu in the limits and --nproc-per-node to a pod's number of them.
apiVersion: v1
kind: Service
metadata:
  name: tokenloom-ranks
spec:
  clusterIP: None
  publishNotReadyAddresses: true # the ranks must meet before any is ready
  selector: {app: tokenloom-ranks}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tokenloom-ranks
spec:
  serviceName: tokenloom-ranks
  replicas: 2
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete} # the ranks must change together: delete all the pods
  selector:
    matchLabels: {app: tokenloom-ranks}
  template:
    metadata:
      labels: {app: tokenloom-ranks, tokenloom: shard}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 35
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: shard
          image: tokenloom:cpu
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=1
            - --node-rank=$(POD_INDEX)
            - --master-addr=tokenloom-ranks-0.tokenloom-ranks
            - --master-port=29500
            - --no-python
            - tokenloom
          args: [shard, --hostname, 0.0.0.0, --grpc-port, "3001"]
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
          envFrom:
            - configMapRef: {name: tokenloom}
            - secretRef: {name: tokenloom, optional: true}
          ports:
            - {name: grpc, containerPort: 3001}
          readinessProbe: # only the first pod listens, so only it is ever ready, and the routers find no other
            grpc: {port: 3001}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            limits: {cpu: "2", memory: 4Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
