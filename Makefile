PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
OLDEST_TRL := 1.16.0
# What meets TRL's own code. Resuming, the table of architectures and launching rest on libraries that both passes share.
TRAINER_TESTS := $(addprefix tests/train/test_,$(addsuffix .py,ranks trainer collator weights)) \
	tests/fold/test_folding.py tests/report/test_guard.py --deselect tests/fold/test_folding.py::test_two_steps_equal \
	--deselect tests/train/test_ranks.py::test_the_command_starts

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: install quickstart test lint deepspeed architectures templates gpu

install: .venv/installed

quickstart: install
	$(BIN)/python examples/quickstart.py

test: lint .venv/trl-$(OLDEST_TRL)
	$(BIN)/pytest --quiet --numprocesses 2
	PYTHONPATH=$(CURDIR)/.venv/trl-$(OLDEST_TRL) $(BIN)/pytest --quiet --numprocesses 2 $(TRAINER_TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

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

# The tests build the real Qwen, Llama and Mistral tokenizers from data files in their makers' packages.
.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps --upgrade --target .venv/vocabularies dashscope llama-models mistral-common
	touch $@

.venv/trl-$(OLDEST_TRL): | .venv/installed
	$(BIN)/pip install --quiet --no-deps --target $@ trl==$(OLDEST_TRL)

.venv/deepspeed: | .venv/installed
	DS_ACCELERATOR=cpu $(INSTALL) --no-deps --target $@ deepspeed einops hjson msgpack ninja py-cpuinfo
