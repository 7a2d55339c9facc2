# Redis, a router, a scheduler and two CPU workers on one machine. See docs/deployment.md.
#
#   docker compose up --wait
#   docker compose up --wait --scale worker=4
name: octavo

x-container: &container
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-service: &service
  <<: *container
  init: true
  tmpfs: [/tmp]
  stop_grace_period: 45s # --drain-timeout is 30 s
  healthcheck: &healthcheck
    test:
      - CMD
      - python
      - -c
      - |
        import http.client, os, sys
        service = http.client.HTTPConnection("127.0.0.1", int(os.environ["OCTAVO_PORT"]))
        service.request("GET", "/health")
        sys.exit(service.getresponse().status != 200)
    interval: 10s
    timeout: 5s
    start_period: 30m # workers, and so the router, are not ready until the model has loaded

# The defaults below are no secrets. They serve while every port is published on loopback alone.
x-token: &token
  OCTAVO_INTERNAL_TOKEN: ${OCTAVO_INTERNAL_TOKEN:-local-only}
x-redis: &redis
  OCTAVO_REDIS_URL: redis://:${REDIS_PASSWORD:-local-only}@redis:6379

# Services may start in any order. `depends_on` is for stopping, which goes in reverse: the router
# finishes its streams while the workers and the scheduler are still there.
services:
  router:
    <<: *service
    build: &core
      context: .
      dockerfile: deploy/Dockerfile
      target: core
    command: [router]
    environment:
      <<: [*token, *redis]
      OCTAVO_PORT: 8000
      OCTAVO_GRPC_PORT: 50051
      OCTAVO_SCHEDULER_ADDRESS: scheduler:50052
      OCTAVO_API_KEY: ${OCTAVO_API_KEY:-}
    ports:
      - 127.0.0.1:${OCTAVO_PORT:-8000}:8000
      - 127.0.0.1:${OCTAVO_GRPC_PORT:-50051}:50051
    depends_on: [worker]

  worker:
    <<: *service
    build:
      <<: *core
      target: worker
      args:
        TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
    command: [worker]
    environment:
      <<: *token
      OCTAVO_PORT: 8002
      OCTAVO_GRPC_PORT: 50053
      OCTAVO_SCHEDULER_ADDRESS: scheduler:50052
      OCTAVO_MODEL: ${OCTAVO_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      OCTAVO_DEVICE: cpu
      OMP_NUM_THREADS: ${WORKER_THREADS:-1} # workers that each take every core slow to a crawl
      HF_TOKEN: ${HF_TOKEN:-}
      OCTAVO_KV_OFFLOADING_SIZE: ${WORKER_KV_HOST_GIB:-0}
      OCTAVO_KV_DISK_SIZE: ${WORKER_KV_DISK_GIB:-}
      OCTAVO_KV_DISK_PATH: ${WORKER_KV_DISK_GIB:+/kv}
    volumes:
      - models:/cache
      - kv:/kv # apart from the models, since prompts can be recovered from it
    shm_size: 2gb # ranks talk through /dev/shm, which by default holds 64 MB
    deploy:
      replicas: 2
    depends_on: [scheduler]

  scheduler:
    <<: *service
    build: *core
    command: [scheduler]
    environment:
      <<: [*token, *redis]
      OCTAVO_PORT: 8001
      OCTAVO_GRPC_PORT: 50052
    healthcheck:
      <<: *healthcheck
      start_period: 1m
    depends_on: [redis]

  redis:
    <<: *container
    image: redis:8
    user: redis
    # Nothing is saved: schedulers fill an empty index again.
    command:
      - redis-server
      - --bind
      - 0.0.0.0
      - --port
      - "6379"
      - --requirepass
      - ${REDIS_PASSWORD:-local-only}
      - --save
      - ""
      - --maxmemory
      - 512mb
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:-local-only}
    healthcheck:
      test: [CMD, redis-cli, -e, -h, 127.0.0.1, -p, "6379", ping]
      interval: 10s
      timeout: 5s

volumes:
  models:
  kv:
