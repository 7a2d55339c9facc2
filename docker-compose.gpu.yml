# One replica on WORKER_GPUS NVIDIA GPUs, in place of the CPU workers.
#
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --wait
services:
  worker:
    image: ${COMPOSE_PROJECT_NAME}-worker-cuda # or a CPU image that was built earlier would do
    pull_policy: build # no registry has it
    build:
      args:
        TORCH_INDEX_URL: ${CUDA_TORCH_INDEX_URL:-} # the default build of torch has CUDA 13
    environment:
      OCTAVO_DEVICE: cuda
      # Their product must be WORKER_GPUS.
      OCTAVO_TENSOR_PARALLEL_SIZE: ${WORKER_TENSOR_SIZE:-${WORKER_GPUS:-1}}
      OCTAVO_DATA_PARALLEL_ATTENTION_SIZE: ${WORKER_ATTENTION_SIZE:-1}
    ulimits:
      memlock: ${WORKER_MEMLOCK:--1} # NCCL pins memory. A rootless engine cannot grant -1
    deploy:
      replicas: 1 # Docker would give every copy the same GPUs
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: ${WORKER_GPUS:-1}
              capabilities: [gpu]
