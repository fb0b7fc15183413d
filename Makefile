# Every target makes its environment first if it is missing. Pass options with ARGS, as in `make demo ARGS=--json`.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
SERVERS := .venv/servers/bin/valkey-server
# More processes than CI has cores, since these tests spend half of their time waiting for timers and the disk.
PARALLEL := --numprocesses 4 --dist worksteal
IN_PAIRS := --numprocesses 2 --dist worksteal
ENVIRONMENT := $(PYTHON) -m tests.system.environments
STAND_IN := $(BIN)/python -m tests.system.cuda.environment
BY_FILE := --dist loadfile
# These check arithmetic at length. On other versions of Python and the libraries, shorter tests run the same code.
NO_STUDIES := $(addprefix --ignore tests/,tools/sim/test_log.py tools/sim/test_replay.py tools/plan tools/wear \
	tools/gate/test_gain.py engine/test_flash.py engine/test_purge_model.py tiers/ssd/test_purge_cost.py \
	tiers/ssd/test_reclaim.py cli/test_wear.py index/test_block_index.py system/test_checkpoint_benchmark.py)
# Tests start hundreds of Python processes. Without bytecode files, each would compile what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo check all test test-pure test-newest test-lowest test-slow test-long test-gpu gpu-report cuda-stand-in fdp fdp-all valkey sglang vllm
.PHONY: kernels bench-vllm bench-vllm-gate bench-vllm-eviction
.PHONY: lint fetch bench bench-gpu bench-layers bench-sglang bench-gate bench-shared bench-checkpoints bench-ranks

# One thread for each model: torch's threads spin while they wait for a core that another test process has.
test test-pure test-lowest test-slow: export OMP_NUM_THREADS := 1

setup: $(READY)

$(READY): pyproject.toml requirements-dev.txt setup.py $(wildcard native/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --requirement requirements-dev.txt --editable .
	touch $@

demo: $(READY)
	$(BIN)/kvtier demo $(ARGS)

check: lint test
	$(BIN)/python -m tests.trust.simulation --seeds 150

# Every test that needs no GPU.
all: override ARGS += --no-skips
all: lint test test-pure test-newest test-lowest test-slow kernels valkey fdp-all sglang vllm test-long

test: $(READY)
	$(BIN)/pytest $(PARALLEL) $(ARGS)

# The parts that have C versions, without the C module. Child processes would have it, so their tests are left out.
test-pure: $(READY)
	$(BIN)/pytest $(PARALLEL) --pure --no-skips --ignore tests/tiers/ssd/test_processes.py tests/test_keys.py \
		$(addprefix tests/,io memory runtime eviction index policy tiers/ssd tiers/test_conformance.py api/test_tensors.py) $(ARGS)

# What `make test` runs, less what needs torch. It uses the C module that setup built, as a wheel's user would.
# Its gets all run in batches, so that the same tests cover both ways of a get.
test-newest: $(READY)
	$(ENVIRONMENT) newest -m pytest $(PARALLEL) $(NO_STUDIES) --no-skips --without torch --without transformers \
		--no-short-gets $(ARGS)

# The tests of processes that share a store depend on Python and the kernel, which are those of `make test` here.
test-lowest: $(READY) $(SERVERS)
	$(ENVIRONMENT) lowest -m pytest $(PARALLEL) $(NO_STUDIES) --no-skips --without transformers \
		--ignore tests/tiers/ssd/test_processes.py $(ARGS)
	$(ENVIRONMENT) lowest -m pytest $(IN_PAIRS) -m 'valkey and not slow' --no-skips tests/tiers/test_conformance.py \
		tests/tiers/shared/test_connections.py $(ARGS)
	$(ENVIRONMENT) lowest-transformers -m pytest --no-skips tests/integrations/test_transformers*.py $(ARGS)

test-slow: $(READY) $(SERVERS)
	$(BIN)/pytest --numprocesses 3 $(BY_FILE) --no-loadscope-reorder -m slow --no-skips $(ARGS)

# The packing kernels under sanitizers, and those of other CPUs under emulation. test-long has the long form.
kernels: $(READY)
	$(BIN)/pytest -m kernels --no-skips tests/trust/test_fuzz_packing.py $(ARGS)

# The long forms of the tests that inject faults, as docs/guarantees.md describes them.
test-long: $(READY)
	$(BIN)/python -m tests.trust.simulation --seeds 10000
	$(BIN)/python -m tests.trust.kills --kills 1000
	$(BIN)/python -m tests.trust.soak --seconds 1800
	FUZZ_SCALE=50 $(BIN)/pytest $(IN_PAIRS) -m '' --timeout 0 --no-skips tests/trust -k fuzz $(ARGS)

test-gpu: $(READY)
	$(BIN)/pytest -m gpu --no-skips $(ARGS)

# It runs on the machine's own torch, and so makes no environment.
gpu-report:
	$(PYTHON) benchmarks/gpu_report.py $(ARGS)

# A CUDA build of torch on a stand-in for the CUDA runtime. It needs g++ and 1.2 GB in the user's cache directory.
cuda-stand-in: $(READY)
	$(STAND_IN) -m pytest -m stand_in --no-skips tests/system/cuda $(ARGS)
	$(STAND_IN) benchmarks/gpu_report.py --stand-in --out bench-results/stand-in-report.md
	$(STAND_IN) -m tests.system.cuda.count_calls

fdp: $(READY)
	$(BIN)/pytest -m fdp --no-skips tests/system/fdp -k 'not 6.12' $(ARGS)

fdp-all: $(READY)
	$(BIN)/pytest -m fdp --no-skips tests/system/fdp $(ARGS)

# What the other targets would download when they first run. It needs no .venv, so it can run beside setup.
fetch:
	$(PYTHON) -m tests.system.sglang.environment --fetch
	$(PYTHON) -m tests.system.vllm.environment --fetch
	for name in newest lowest lowest-transformers 3.12; do $(ENVIRONMENT) $$name || exit; done
	$(PYTHON) -m tests.system.fdp.parts newest 6.1

# Those on the PATH will do. Otherwise they come from conda-forge.
$(SERVERS): | $(READY)
	if command -v valkey-server && command -v redis-server; then \
		mkdir -p $(@D) && ln -sf "$$(command -v valkey-server)" "$$(command -v redis-server)" $(@D); \
	else \
		command -v micromamba || { echo "Install valkey-server and redis-server, or micromamba to fetch them."; exit 1; }; \
		micromamba create --yes --quiet --prefix $(CURDIR)/.venv/redis --channel conda-forge redis-server && \
		micromamba create --yes --quiet --prefix $(CURDIR)/.venv/servers --channel conda-forge valkey-server && \
		ln -sf ../../redis/bin/redis-server $(@D); \
	fi

valkey: $(READY) $(SERVERS)
	$(BIN)/pytest $(IN_PAIRS) -m valkey --no-skips --ignore tests/system/sglang $(ARGS)

sglang: $(SERVERS)
	$(PYTHON) -m tests.system.sglang.environment -m pytest --numprocesses 2 $(BY_FILE) -m sglang --no-skips \
		tests/system/sglang $(ARGS)

vllm: $(SERVERS)
	$(PYTHON) -m tests.system.vllm.environment -m pytest --numprocesses 2 --dist loadgroup -m vllm --no-skips tests/system/vllm $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: $(READY)
	$(BIN)/python benchmarks/gpu.py $(ARGS)

bench-layers: $(READY)
	$(BIN)/python -m benchmarks.by_layer $(ARGS)

bench-sglang:
	$(PYTHON) -m tests.system.sglang.environment benchmarks/sglang_pages.py $(ARGS)

bench-gate: $(READY)
	$(PYTHON) -m tests.system.sglang.environment benchmarks/sglang_gate.py $(ARGS)

bench-checkpoints: $(READY)
	$(BIN)/python -m benchmarks.checkpoints $(ARGS)

bench-ranks: $(READY)
	$(BIN)/python -m benchmarks.ranks $(ARGS)

bench-shared: $(READY) $(SERVERS)
	$(BIN)/python -m benchmarks --suite shared $(ARGS)

bench-vllm:
	$(PYTHON) -m tests.system.vllm.environment benchmarks/vllm_rows.py $(ARGS)

bench-vllm-gate: $(READY)
	$(PYTHON) -m tests.system.vllm.environment benchmarks/vllm_gate.py $(ARGS)

bench-vllm-eviction:
	$(PYTHON) -m tests.system.vllm.environment benchmarks/vllm_eviction.py $(or $(ARGS),cpu)
