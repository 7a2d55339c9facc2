MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
MINUTES ?= 10
BIN := .venv/bin
PACKAGES := octavo octavo_core kv_registry router scheduler_svc gpu_worker
NULL_ENV := .venv-null-device
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
DOCKER ?= docker
TAG ?= $(shell sed -n 's/^appVersion: //p' deploy/helm/octavo/Chart.yaml)
IMAGE = $(if $(REGISTRY),$(REGISTRY:%/=%)/)octavo

# A Python that will not do is refused before it leaves an environment for the next run to trip on.
define create_environment
@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
	echo "Octavo needs Python 3.11 or later. Install one, and name it: make PYTHON=python3.12" >&2; \
	exit 1; }
@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { \
	echo "$(PYTHON) lacks its venv module. On Debian and Ubuntu: apt-get install" \
		"$$($(PYTHON) -c 'import sys; print("python3.%d-venv" % sys.version_info.minor)')" >&2; \
	exit 1; }
$(PYTHON) -m venv $(1)
endef

.PHONY: serve test test-slow test-clients test-quantizers test-gpu test-null-device fuzz lint format stubs docs surface tools constraints images push clean

serve: .venv/.worker ## Serve MODEL. Further flags go in ARGS.
	$(BIN)/octavo serve $(MODEL) $(ARGS)

# Tests start hundreds of processes, which should not each compile the source.
# Two files run at a time. Idle OpenMP threads must sleep, or each would spin on the other's core.
test: tools .venv/.dev ## Run the tests. Options for pytest go in ARGS.
	$(BIN)/python -m compileall -q $(PACKAGES) tests/support
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-slow: .venv/.dev ## Larger models, Kubernetes' control plane, and installs into new environments.
	@scripts/fetch_tools.sh --slow
	$(BIN)/pytest -m slow --ignore tests/clients --ignore tests/quantizers $(ARGS)

test-clients: .venv/.dev .venv-clients/.ready ## Agent clients, lm-eval, guidellm, LangChain, LlamaIndex and schemathesis.
	$(BIN)/pytest -m slow tests/clients $(ARGS)

test-quantizers: .venv/.dev .venv-quantizers/.ready ## Checkpoints from llmcompressor, GPTQModel, AutoAWQ, AutoRound and ModelOpt.
	$(BIN)/pytest -m slow tests/quantizers $(ARGS)

test-gpu: .venv/.dev ## Only the tests that need a CUDA device.
	$(BIN)/pytest -m gpu $(ARGS)

test-null-device: $(NULL_ENV)/.ready ## The GPU path on a CUDA build of torch, with no GPU.
	$(NULL_ENV)/bin/python -m pytest -q -m slow tests/gpu_worker/kernels/test_delta_net.py # only it has fla
	$(NULL_ENV)/bin/python tests/null_device/run.py -m pytest tests/null_device $(ARGS)

fuzz: .venv/.dev ## Every property with fresh seeds, and the C kernels under the sanitizers, for MINUTES.
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -p tests.support.fuzz -m hypothesis --timeout 0 \
		--fuzz-minutes $(MINUTES) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

stubs: .venv/.dev ## Regenerate octavo_core/pb from protos/.
	$(BIN)/python scripts/generate_stubs.py

docs: .venv/.dev ## Rewrite the tables of flags in docs/configuration.md.
	$(BIN)/python scripts/write_flags_doc.py

surface: .venv/.dev ## Record additions to the public surface.
	$(BIN)/python scripts/public_surface.py

tools: ## Fetch the programs that tests run, unless they are on PATH.
	@scripts/fetch_tools.sh

constraints: .venv/.dev ## Record the installed versions as the tested ones.
	$(BIN)/python scripts/write_constraints.py

images: ## Build both images as REGISTRY/NAME:TAG. Options for the build go in ARGS.
	$(DOCKER) build --file deploy/Dockerfile --target core --tag $(IMAGE):$(TAG) $(ARGS) .
	$(DOCKER) build --file deploy/Dockerfile --target worker --tag $(IMAGE)-worker:$(TAG) $(ARGS) .

push: $(if $(REGISTRY),images) ## Build both images and push them to REGISTRY.
	$(if $(REGISTRY),,$(error Say where to push: make push REGISTRY=registry.example/team))
	$(DOCKER) push $(IMAGE):$(TAG)
	$(DOCKER) push $(IMAGE)-worker:$(TAG)
	@echo "Give Helm: --set-string image.registry=$(REGISTRY),image.tag=$(TAG)"

clean:
	rm -rf .venv .venv-clients .venv-quantizers $(NULL_ENV) .tools .gpu-wheels

$(BIN)/python:
	$(call create_environment,.venv)

.venv-clients/.ready .venv-quantizers/.ready: .venv-%/.ready: tests/%/requirements.txt
	$(call create_environment,$(@D))
	$(@D)/bin/python -m pip install --quiet --requirement $<
	@touch $@

# It has a torch of its own, and each torch names its Triton.
$(NULL_ENV)/.ready: tests/null_device/requirements.txt pyproject.toml constraints.txt
	@echo "Installing a CUDA build of torch into $(NULL_ENV); that takes about 6 GB."
	$(call create_environment,$(NULL_ENV))
	grep -vE '^(torch|triton)==' constraints.txt >$(NULL_ENV)/constraints.txt
	$(NULL_ENV)/bin/python -m pip install --quiet --constraint $(NULL_ENV)/constraints.txt \
		--requirement $< --editable ".[worker,gpu]"
	@touch $@

.venv/.worker: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Octavo into .venv; the first time takes a few minutes, and about 6 GB with CUDA."
	$(INSTALL) --editable ".[worker]"
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Octavo and its test tools into .venv."
	$(INSTALL) --editable ".[worker,dev]"
	@touch $@ .venv/.worker
