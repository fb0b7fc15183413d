# Every target makes its environment first if it is missing. Pass options with ARGS, as in `make demo ARGS=--json`.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PARALLEL := --numprocesses 2 --dist worksteal

.PHONY: setup demo test test-pure test-slow test-gpu fdp sglang lint bench bench-gpu bench-sglang bench-gate

setup: $(READY)

$(READY): pyproject.toml requirements-dev.txt setup.py $(wildcard native/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --requirement requirements-dev.txt --editable .
	touch $@

demo: $(READY)
	$(BIN)/kvtier demo $(ARGS)

test: $(READY)
	$(BIN)/pytest $(PARALLEL) $(ARGS)

# The parts that have C twins, on their Python.
test-pure: $(READY)
	$(BIN)/pytest $(PARALLEL) --pure --no-skips tests/test_conformance.py tests/test_keys.py tests/devices tests/eviction \
		tests/policy tests/tiers tests/kvcache/test_tensors.py $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -m slow --no-skips $(ARGS)

test-gpu: $(READY)
	$(BIN)/pytest -m gpu --no-skips $(ARGS)

fdp: $(READY)
	$(BIN)/pytest -m fdp --no-skips tests/fdp $(ARGS)

sglang:
	$(PYTHON) -m tests.sglang.environment -m pytest -m sglang --no-skips tests/sglang $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py $(ARGS)

bench-sglang:
	$(PYTHON) -m tests.sglang.environment benchmarks/sglang_pages.py $(ARGS)

bench-gate: $(READY)
	$(PYTHON) -m tests.sglang.environment benchmarks/sglang_gate.py $(ARGS)
