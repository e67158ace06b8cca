# The settings, the routers, and the name by which they find the shards. Apply it with shards.yaml or multi-host.yaml.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tokenloom
data: # any setting, as its variable; each half reads its own
  MODEL_ID: HuggingFaceTB/SmolLM2-135M-Instruct
---
apiVersion: v1
kind: Service
metadata:
  name: tokenloom
spec:
  selector: {app: tokenloom-router}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: tokenloom-shard
spec:
  clusterIP: None # the name has an address for each group that is ready
  selector: {tokenloom: shard}
  ports:
    - {name: grpc, port: 3001}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom-router
spec:
  replicas: 1
  selector:
    matchLabels: {app: tokenloom-router}
  template:
    metadata:
      labels: {app: tokenloom-router}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      enableServiceLinks: false # a Service named grpc would set GRPC_PORT
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 35
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: router
          image: tokenloom:cpu
          args: [router, --hostname, 0.0.0.0, --port, "8080", --shards, "dns:///tokenloom-shard:3001"]
          envFrom:
            - configMapRef: {name: tokenloom}
            - secretRef: {name: tokenloom, optional: true} # HF_TOKEN, API_KEY, ADMIN_KEY
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          startupProbe: # 10 minutes to download the tokenizer and any adapters
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe: # not /readyz: a restart would not bring the shards back
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop: # until the Service sends no more connections
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
