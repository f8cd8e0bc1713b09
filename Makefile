PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install run test lint format chaos gpu-check image clean

install: $(INSTALLED)
	@scripts/provide-redis.sh .venv

$(INSTALLED): pyproject.toml constraints.txt $(wildcard kernels/csrc/*)
	@scripts/check-tools.sh "$(PYTHON)" "$(CXX)"
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,gpu]'
	@touch $@

# For example: make run ARGS="--decode 2 --port 9000"
run: install
	exec $(BIN)/kvrelay up $(ARGS)

# For example: make test ARGS="tests/core -k codec"
test: install
	@scripts/provide-tools.sh .venv
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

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

gpu-check: install
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

# TARGET is cpu or cuda.
TARGET ?= cpu
image:
	docker build --target $(TARGET) --tag kvrelay:$(TARGET) $(ARGS) .

clean:
	rm -rf .venv build dist
