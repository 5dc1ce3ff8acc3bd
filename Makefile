PYTHON ?= python3
BIN := .venv/bin
# Python compiles a module when it is first imported, and most of the libraries' modules never are.
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE
# The tests build the real Qwen, Llama and Mistral tokenizers from data files in their makers' packages.
VOCABULARIES := dashscope llama-models mistral-common

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: install quickstart test lint floors deepspeed architectures image-architectures round-trips stops templates gpu gpu-tests servers

install: .venv/installed

quickstart: install
	$(BIN)/trl-ext train HuggingFaceTB/SmolLM2-135M-Instruct examples/ferry.csv

test: lint
	$(BIN)/pytest --quiet --numprocesses 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests on the lowest allowed version of each dependency, in an environment of its own. TESTS are pytest's arguments.
TESTS ?= --numprocesses 2
floors: .venv-floors/installed
	.venv-floors/bin/pytest --quiet $(TESTS)

architectures: .venv/installed-dev
	$(BIN)/pytest --quiet --numprocesses 2 tests/architectures.py

# Most processors need torchvision, so this has an environment of its own.
image-architectures: .venv-vision/installed
	.venv-vision/bin/pytest --quiet -rsP --numprocesses 2 tests/image_architectures.py

# Each architecture, fully tuned and with LoRA, is resumed and exported.
round-trips: .venv/installed-dev
	$(BIN)/pytest --quiet --numprocesses 2 tests/round_trips.py

# Many more of the runs that are stopped at a random point, each against the unbroken run.
STOPS ?= 400
stops: .venv/installed-dev
	STOPS=$(STOPS) $(BIN)/pytest --quiet tests/runs/test_stopping.py -k unbroken_runs_weights

# TRL's templates, or each *.jinja file in the folder TEMPLATES, against the reference that renders every prefix.
templates: .venv/installed-dev
	TEMPLATES="$(TEMPLATES)" $(BIN)/pytest --quiet -rs --numprocesses 2 tests/template_folder.py

# Exactness, time and memory on one GPU, into gpu.json. It runs offline, with .venv or any PYTHON that has the dependencies.
gpu:
	$(if $(filter file,$(origin PYTHON)),$(firstword $(wildcard $(BIN)/python) $(PYTHON)),$(PYTHON)) -m benchmarks.gpu $(OPTIONS)

# The tests of the step and of memory on a GPU, and those of ranks on two.
gpu-tests: .venv/installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch sees no GPU.')"
	TEST_DEVICE=cuda $(BIN)/pytest --quiet tests/fold/test_attention.py tests/memory/test_memory.py tests/training/test_step.py \
		tests/images/test_step.py
	$(BIN)/python -c "import sys, torch; sys.exit(torch.cuda.device_count() < 2)" && gpus=cuda || gpus=cpu; \
		TEST_DEVICE=$$gpus $(BIN)/pytest --quiet tests/training/test_step_on_ranks.py

# A tuned model in transformers serve, llama-server and Ollama, which must be on PATH. LLAMA_CPP is a checkout of llama.cpp.
servers: .venv/installed-dev
	LLAMA_CPP="$(abspath $(LLAMA_CPP))" $(BIN)/pytest --quiet tests/with_servers.py

# ZeRO-2 and ZeRO-3 on two CPU ranks. DeepSpeed stays out of the environment, where it would slow every import.
deepspeed: .venv/installed-dev .venv/deepspeed
	PATH=$(CURDIR)/.venv/deepspeed/bin:$(CURDIR)/$(BIN):$$PATH PYTHONPATH=$(CURDIR)/.venv/deepspeed \
		$(BIN)/pytest --quiet tests/with_deepspeed.py

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps --upgrade --target .venv/vocabularies $(VOCABULARIES)
	@# A CPU build of torch comes without Triton, whose interpreter one test uses.
	$(BIN)/python -c "import sys; sys.platform == 'linux' and __import__('triton')" 2>/dev/null || \
		$(INSTALL) --no-deps --upgrade --target .venv/triton triton==3.9.0
	touch $@

# Each dependency's `>=` in pyproject.toml becomes `==`. The tools of the dev extra have no floor.
.venv-floors/installed: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	sed -nE 's/^ +"([A-Za-z0-9_-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > $(@D)/floors.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/floors.txt --editable '.[dev]'
	$(@D)/bin/pip install --quiet --constraint constraints.txt --no-deps --upgrade --target $(@D)/vocabularies \
		$(VOCABULARIES)
	touch $@

.venv-vision/installed: pyproject.toml constraints.txt
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	grep -v '^torch==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/constraints.txt --editable '.[dev,vision]' num2words
	touch $@

.venv/deepspeed: | .venv/installed
	DS_ACCELERATOR=cpu $(INSTALL) --no-deps --target $@ deepspeed einops hjson msgpack ninja py-cpuinfo

# Exports in transformers 4.57, which stays out of the environment. It needs older releases of two other packages.
TRANSFORMERS_4 ?= .venv/transformers-4.57
.PHONY: transformers4
transformers4: .venv/installed-dev $(TRANSFORMERS_4)
	TRANSFORMERS_4=$(abspath $(TRANSFORMERS_4)) $(BIN)/pytest --quiet tests/with_transformers_4.py

$(TRANSFORMERS_4): | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
