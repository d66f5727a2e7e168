PYTHON ?= python3
DATA ?=
DEVICE ?= cpu

BIN := .venv/bin
INSTALLED := .venv/.installed
BENCH_INSTALLED := .venv-bench/.installed
BENCHMARKS ?= $(wildcard experiments/bench_*.py)

# Python compiles the few modules that are imported sooner than pip compiles them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo reference lint pytest test test-slow test-postgres test-gpu test-browser test-install bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt \
		--editable ".[digits,encoders,postgres,sweeps,dev]"
	touch $@

demo: install
	@$(BIN)/torchbandits experiment=demo

reference: install
	$(BIN)/python docs/write_reference.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: install
	$(MAKE) --jobs 2 --output-sync lint pytest

pytest: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

test-slow: install
	$(BIN)/pytest -m "slow and not postgres"

# Needs PostgreSQL's initdb and PgBouncer, on the PATH or from Debian's packages.
test-postgres: install
	$(BIN)/pytest -m postgres

# Holds every policy and Bandit on a GPU to the CPU's results, and prints the speed table.
test-gpu: install
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'this needs a GPU'"
	$(BIN)/pytest -m gpu
	$(BIN)/python experiments/bench_rounds.py --only beside_cpu --device cuda

# Needs Chromium on the PATH.
test-browser: install
	$(BIN)/pytest -m browser tests/harness/test_browser.py

# PYTHON picks the interpreter of the fresh environment.
test-install: install
	INSTALL_PYTHON=$(PYTHON) $(BIN)/pytest -m install tests/test_install.py

# The peers have an environment of their own, since adelie needs an older NumPy.
$(BENCH_INSTALLED): pyproject.toml constraints.txt experiments/constraints.txt
	test -x .venv-bench/bin/pip || $(PYTHON) -m venv .venv-bench
	grep -Ev '^(numpy|pandas|pyarrow)==' constraints.txt | cat - experiments/constraints.txt > .venv-bench/pins
	.venv-bench/bin/pip install --quiet --constraint .venv-bench/pins \
		--editable ".[digits,encoders,bench]"
	touch $@

# Each script gets the options that its --help lists. One that fails does not stop the others.
bench: $(BENCH_INSTALLED)
	@status=0; for script in $(BENCHMARKS); do \
		printf '\n## %s\n\n' "$$script"; \
		options=$$(.venv-bench/bin/python "$$script" --help); set --; \
		case "$$options" in *--device*) set -- --device "$(DEVICE)";; esac; \
		case "$$options" in *--data*) [ -z "$(DATA)" ] || set -- "$$@" --data "$(DATA)";; esac; \
		.venv-bench/bin/python "$$script" "$$@" || status=1; \
	done; exit $$status
