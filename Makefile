PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
DEV_READY := .venv/.dev-ready

.PHONY: install demo lint test test-cluster drill test-install

install: $(READY)

demo: $(READY)
	$(BIN)/hpc-retina demo

lint: $(DEV_READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: $(DEV_READY)
	$(BIN)/pytest --numprocesses 2

# Needs root and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
test-cluster: $(DEV_READY)
	$(BIN)/python slurm/throwaway_cluster.py $(BIN)/pytest -m 'slurm and not drill'

# Every fault, the slow ones too.
drill: $(DEV_READY)
	$(BIN)/python slurm/throwaway_cluster.py $(BIN)/pytest -m slurm tests/cluster/test_drill.py

test-install: $(DEV_READY)
	$(BIN)/pytest -m install

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(DEV_READY): $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
