PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
LOWEST := build/lowest
MARKS := not exhaustive

# Pip would do this on one core, and like pip it passes over files that are not for this Python.
# With LAZY_BYTECODE=1 the first import does it instead, which needs a writable .venv.
COMPILE_BYTECODE := $(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
PYTEST := $(BIN)/pytest --dist loadgroup --no-loadscope-reorder

.PHONY: install run test test-all test-fast test-lowest lint format chaos fuzz upgrade-check gpu-check image clean

install: $(INSTALLED)
	@scripts/provide-redis.sh .venv

$(INSTALLED): pyproject.toml constraints.txt $(shell find kernels/csrc)
	@scripts/check-tools.sh "$(PYTHON)" "$(CXX)"
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[dev,gpu]'
	$(if $(LAZY_BYTECODE),,$(COMPILE_BYTECODE))
	@touch $@

# For example: make run ARGS="--decode 2 --port 9000"
run: install
	exec $(BIN)/kvrelay up $(ARGS)

# For example: make test ARGS="tests/core -k codec"
test: install
	@scripts/provide-tools.sh .venv
	$(PYTEST) --numprocesses 3 -m "$(MARKS)" $(ARGS)

test-all:
	$(MAKE) test MARKS=

# No service, download or long computation: see tests/support/tiers.py.
test-fast: $(INSTALLED)
	$(PYTEST) --numprocesses 2 -m "not (cluster or slow or exhaustive)" $(ARGS)

# The tests, with each dependency at its lower bound. Those versions shadow the ones in .venv,
# whose huggingface_hub names a pytest plugin that the older one lacks.
test-lowest: $(LOWEST)/installed
	PYTHONPATH=$(abspath $(LOWEST)) PYTEST_ADDOPTS="-p no:huggingface_hub" $(MAKE) test

$(LOWEST)/installed: $(INSTALLED) scripts/lowest_versions.py
	rm -rf $(LOWEST)
	pins=$$($(BIN)/python scripts/lowest_versions.py) && \
	$(BIN)/pip install --no-compile --no-warn-conflicts --target $(LOWEST) $$pins
	@touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

chaos: install
	$(BIN)/python -m tests.chaos $(ARGS)

fuzz: install
	$(BIN)/python -m tests.fuzz $(ARGS)

# Upgrades a running cluster from the release at OLD_REF, which installs itself under build/.
OLD_REF ?= fd3192e
upgrade-check: install
	commit=$$(git rev-parse --verify --short "$(OLD_REF)^{commit}") && old=build/release-$$commit && \
	mkdir -p $$old && git archive $$commit | tar -x -C $$old && $(MAKE) -C $$old install && \
	$(BIN)/python -m tests.upgrade --old $$old/$(BIN)/python $(ARGS)

gpu-check: install
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

# TARGET is cpu or cuda.
TARGET ?= cpu
image:
	docker build --target $(TARGET) --tag kvrelay:$(TARGET) $(ARGS) .

clean:
	rm -rf .venv build dist
