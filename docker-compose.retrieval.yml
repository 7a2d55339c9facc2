# An embedder and a reranker beside the chat model, behind the same router. For CPUs.
#
#   docker compose -f docker-compose.yml -f docker-compose.retrieval.yml up --wait
x-no-tiers: &no-tiers # an encoder keeps no KV
  OCTAVO_KV_OFFLOADING_SIZE: 0
  OCTAVO_KV_DISK_SIZE: ""
  OCTAVO_KV_DISK_PATH: ""

services:
  router:
    depends_on: [embedder, reranker]

  embedder:
    extends: {file: docker-compose.yml, service: worker}
    environment:
      <<: *no-tiers
      OCTAVO_MODEL: ${EMBEDDER_MODEL:-sentence-transformers/all-MiniLM-L6-v2}
    deploy:
      replicas: 1

  reranker:
    extends: {file: docker-compose.yml, service: worker}
    environment:
      <<: *no-tiers
      OCTAVO_MODEL: ${RERANKER_MODEL:-cross-encoder/ms-marco-MiniLM-L6-v2}
    deploy:
      replicas: 1
