PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# The floor in pyproject.toml. `make test` runs TRAINER_TESTS on it too, unless it is the pinned version.
OLDEST_TRL := 1.20.0
OLDER_TRL := $(if $(shell grep -Fx trl==$(OLDEST_TRL) constraints.txt),,.venv/trl-$(OLDEST_TRL))
# What meets TRL's own code. Resuming, the table of architectures and launching rest on libraries that both passes share.
TRAINER_TESTS := $(addprefix tests/train/test_,$(addsuffix .py,ranks trainer collator weights)) \
	tests/fold/test_folding.py tests/report/test_guard.py --deselect tests/fold/test_folding.py::test_two_steps_equal \
	--deselect tests/train/test_ranks.py::test_the_command_starts
# The tests build the real Qwen, Llama and Mistral tokenizers from data files in their makers' packages.
VOCABULARIES := dashscope llama-models mistral-common

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: install quickstart test lint floors deepspeed architectures templates gpu

install: .venv/installed

quickstart: install
	$(BIN)/python examples/quickstart.py

test: lint $(OLDER_TRL)
	$(BIN)/pytest --quiet --numprocesses 2
ifdef OLDER_TRL
	PYTHONPATH=$(CURDIR)/$(OLDER_TRL) $(BIN)/pytest --quiet --numprocesses 2 $(TRAINER_TESTS)
endif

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

# TRL's templates, or each *.jinja file in the folder TEMPLATES, against the reference that renders every prefix.
templates: .venv/installed-dev
	TEMPLATES="$(TEMPLATES)" $(BIN)/pytest --quiet -rs --numprocesses 2 tests/template_folder.py

# The CUDA tests, then the step benchmarks. DATA is the folder that docs/performance.md describes.
gpu: .venv/installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch sees no GPU.')"
	$(BIN)/pytest --quiet tests/fold/test_attention.py -k on_cuda
	$(BIN)/python -m benchmarks --data "$(DATA)" --only fold shared-prefix step whole-model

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
	touch $@

# Each dependency's `>=` in pyproject.toml becomes `==`. The tools of the dev extra have no floor.
.venv-floors/installed: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	sed -nE 's/^ +"([A-Za-z0-9_-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > $(@D)/floors.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/floors.txt --editable '.[dev]'
	$(@D)/bin/pip install --quiet --constraint constraints.txt --no-deps --upgrade --target $(@D)/vocabularies \
		$(VOCABULARIES)
	touch $@

.venv/trl-$(OLDEST_TRL): | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ trl==$(OLDEST_TRL)

.venv/deepspeed: | .venv/installed
	DS_ACCELERATOR=cpu $(INSTALL) --no-deps --target $@ deepspeed einops hjson msgpack ninja py-cpuinfo
