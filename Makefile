# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
DIGITS = models/digits/model.json -i models/digits/samples.npz

PLATFORMS = aarch64 windows old-x86 macos

.PHONY: demo test lint platforms $(PLATFORMS)

demo: $(VENV)/.base
	$(BIN)/graphrun validate $(DIGITS)
	$(BIN)/graphrun run $(DIGITS) --output digit

# With one process on each CPU, OpenBLAS's spinning threads would only be in the way.
test: $(VENV)/.test
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n logical --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Outside CI, since it downloads two Pythons, and needs micromamba, qemu-user and Wine.
platforms: $(PLATFORMS)

$(PLATFORMS): $(VENV)/.compile
	PYTHON=$(abspath $(BIN))/python tests/platforms/run $@ $(VENV)/$@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.test $(VENV)/.dev $(VENV)/.compile: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@
