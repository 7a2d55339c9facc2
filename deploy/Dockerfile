# `make images` builds two targets: core, for routers and schedulers, and worker.
# Each installs its libraries first and Octavo last, so a change to the code rebuilds little.
ARG PYTHON_IMAGE=python:3.11-slim

FROM ${PYTHON_IMAGE} AS build
WORKDIR /source
COPY . .
RUN python -m pip wheel --no-deps --wheel-dir /dist .
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], sep='\n', file=open('/dist/core.txt', 'w')); \
extras = project['optional-dependencies']; \
print(*extras['worker'], *extras['gpu'], sep='\n', file=open('/dist/worker.txt', 'w'))"

FROM ${PYTHON_IMAGE} AS base
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp octavo
RUN python -m venv /opt/octavo
ENV PATH=/opt/octavo/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 OCTAVO_HOST=0.0.0.0
COPY constraints.txt /dist/
COPY --from=build /dist/core.txt /dist/
RUN pip install --constraint /dist/constraints.txt --requirement /dist/core.txt
ENTRYPOINT ["octavo"]

FROM base AS core
COPY --from=build /dist/*.whl /dist/
RUN pip install --no-deps /dist/*.whl
# By number, since Kubernetes cannot tell that a name is not root's.
USER 10001:10001
EXPOSE 8000 50051
CMD ["router"]

FROM base AS worker
# The CPU's kernels are compiled at first start, as is Triton's module for the GPU's driver.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# An index with another build of torch, such as the one for CPUs. Without it, torch brings CUDA.
ARG TORCH_INDEX_URL
RUN if [ -n "$TORCH_INDEX_URL" ]; then \
    pip install --no-deps --index-url "$TORCH_INDEX_URL" --constraint /dist/constraints.txt torch; fi
COPY --from=build /dist/worker.txt /dist/
# Triton is large, and it and fla-core are of no use beside a CPU build of torch.
RUN if pip freeze | grep -q '^torch==.*+cpu'; then \
    sed --in-place '/^triton/d; /^fla-core/d' /dist/worker.txt; fi
RUN pip install --constraint /dist/constraints.txt --requirement /dist/worker.txt
COPY --from=build /dist/*.whl /dist/
RUN pip install --no-deps /dist/*.whl
# A new Docker volume takes the owner of the folder that it covers.
RUN install --directory --owner 10001 --group 10001 /cache /kv
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton XDG_CACHE_HOME=/cache
# Where some Kubernetes providers mount the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
CMD ["worker"]
