PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := pip install --quiet --disable-pip-version-check "$(TORCH)" --editable

.PHONY: demo test test-quick lint docs bench sweep soak gpu-check install-check

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/$(INSTALL) ".[test,lint,docs]"
	touch $@

$(VENV)/.bench: $(VENV)/.ready
	$(BIN)/$(INSTALL) ".[bench]"
	touch $@

# The demo has an environment of its own, because it needs few of the tests' libraries.
.venv-demo/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/$(INSTALL) ".[demo]"
	touch $@

# make demo TEXT=book.txt. The name travels in the environment, so the shell never parses it.
override TEXT := $(value TEXT)
export TEXT
demo: .venv-demo/.ready
	@.venv-demo/bin/python docs/examples/finetune_bert.py $${TEXT:+"--text=$$TEXT"} $(if $(filter-out 0,$(COMPILE)),--compile)

test: $(VENV)/.ready
	$(BIN)/pytest -q

QUICK := tests/spec tests/comm/test_collectives.py tests/tensor/test_tensors.py \
	tests/tensor/test_dispatch.py tests/ops/test_linear.py tests/runtime/test_training.py \
	tests/zero/test_loops.py
test-quick: $(VENV)/.ready
	$(BIN)/pytest -q $(QUICK)

docs: $(VENV)/.ready
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check spectp tests docs/examples docs/conf.py
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python tests/benchmarks/races.py
	$(BIN)/python tests/benchmarks/limits.py
	$(BIN)/python tests/benchmarks/long_context.py
	$(BIN)/python tests/benchmarks/estimates.py
	$(BIN)/python tests/benchmarks/compile_time.py
	$(BIN)/python tests/benchmarks/overheads.py
	$(BIN)/python tests/benchmarks/adapters.py
	$(BIN)/python tests/benchmarks/memory.py
	$(BIN)/python tests/benchmarks/scale.py
	$(BIN)/python tests/benchmarks/count_modes.py
	$(BIN)/python tests/benchmarks/remote_call.py
	[ "$$(id -u)" != 0 ] || $(BIN)/python tests/benchmarks/slow_link.py
	[ "$$(id -u)" != 0 ] || $(BIN)/python tests/benchmarks/plan_ranking.py

sweep: $(VENV)/.ready
	$(BIN)/pytest -q -m sweep
	$(BIN)/python tests/torch_samples.py
	$(BIN)/python tests/torch_samples.py --axis cp --dtypes float32
	$(BIN)/python tests/benchmarks/pretrained.py
	$(BIN)/python tests/benchmarks/sweep.py --write docs/models.md
	$(BIN)/python tests/benchmarks/sweep.py --experts
	$(BIN)/python tests/benchmarks/sweep.py --context --write docs/context-models.md

# It installs nothing: without the environment above, it takes the torch that PYTHON has.
DEVICE ?= cuda
gpu-check:
	$(if $(wildcard $(VENV)/.ready),$(BIN)/python,$(PYTHON)) tests/devices/check.py $(DEVICE)

install-check:
	$(PYTHON) tests/install.py "$(TORCH)"

soak: $(VENV)/.ready
	$(BIN)/python tests/benchmarks/soak.py
