# One replica on WORKER_GPUS NVIDIA GPUs, in place of the CPU workers.
#
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build --wait
services:
  worker:
    build:
      args:
        TORCH_INDEX_URL: "" # the default build of torch, which has CUDA
    environment:
      OCTAVO_DEVICE: cuda
      OCTAVO_TENSOR_PARALLEL_SIZE: ${WORKER_GPUS:-1}
    ulimits:
      memlock: -1 # NCCL pins memory
    deploy:
      replicas: 1 # Docker would give every copy the same GPUs
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: ${WORKER_GPUS:-1}
              capabilities: [gpu]
