# See docs/deployment.md.
name: tokenloom

x-service: &service
  build:
    context: .
    target: cpu
    args: [TORCH_CPU_INDEX]
  environment: [MODEL_ID, REVISION, HF_TOKEN, HF_HUB_OFFLINE, API_KEY, ADMIN_KEY] # passed on if they are set
  volumes: ["models:/data"]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  init: true
  restart: unless-stopped
  stop_grace_period: 30s # open requests get 25

x-shard: &shard
  <<: *service
  command: [shard, --hostname, 0.0.0.0, --grpc-port, "3001"]
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - |
        import grpc, sys
        from grpc_health.v1 import health_pb2 as pb, health_pb2_grpc
        channel = grpc.insecure_channel("127.0.0.1:3001", [("grpc.enable_http_proxy", 0)])
        reply = health_pb2_grpc.HealthStub(channel).Check(pb.HealthCheckRequest(), timeout=5)
        sys.exit(reply.status != reply.SERVING)
    interval: 10s
    timeout: 10s
    start_period: 30m # the first start downloads the model

services:
  router:
    <<: *service
    command: [router, --hostname, 0.0.0.0, --port, "8080", --shards, "dns:///shard:3001"]
    ports: ["${PUBLISH:-127.0.0.1:3000}:8080"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - |
          import httpx, sys
          client = httpx.Client(verify=False, trust_env=False, timeout=4)
          try:
              reply = client.get("http://127.0.0.1:8080/readyz")
          except httpx.TransportError:  # as with --ssl-certfile
              reply = client.get("https://127.0.0.1:8080/readyz")
          sys.exit(reply.status_code != 200)
      interval: 10s
      timeout: 10s
      start_period: 30m

  shard: *shard

  shard-gpu:
    <<: *shard
    profiles: [gpu]
    build:
      context: .
      target: cuda
    command: [shard, --hostname, 0.0.0.0, --grpc-port, "3001", --device, cuda]
    shm_size: 1gb # for NCCL
    networks:
      default:
        aliases: [shard]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  prometheus:
    profiles: [prometheus]
    image: prom/prometheus:v3.5.0
    volumes: ["./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro"]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

volumes:
  models:
