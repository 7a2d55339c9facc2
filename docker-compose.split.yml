# A worker that computes long prompts, beside the others, which then decode. For CPUs.
#
#   docker compose -f docker-compose.yml -f docker-compose.split.yml up --wait --scale prefill=2
services:
  router:
    depends_on: [prefill]

  worker:
    environment:
      OCTAVO_ROLE: decode

  prefill:
    extends: {file: docker-compose.yml, service: worker}
    environment:
      OCTAVO_ROLE: prefill
    deploy:
      replicas: 1
