PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
DEV_READY := .venv/.dev-ready

# The build of torch: cpu, cu126 or cu130. Empty means PyPI's, which needs NVIDIA driver 580 and a
# card from Turing on. Where nvidia-smi shows an older driver or card, the default is cu126.
TORCH ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, '/^[0-9]/ && ($$1 + 0 < 580 || $$2 + 0 < 7.5) { print "cu126"; exit }')
TORCH_READY := .venv/.torch-$(TORCH)

PYTEST := $(BIN)/pytest --durations 15
ON_CLUSTER := $(BIN)/python slurm/throwaway_cluster.py --user

.PHONY: install install-dev demo generated lint test test-cluster drill test-install

install: $(READY)

install-dev: $(DEV_READY)

demo: $(READY)
	$(BIN)/hpc-retina demo

# After a change to any setting's declaration.
generated: $(DEV_READY)
	$(BIN)/python -m tools.generate

lint: $(DEV_READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: $(DEV_READY)
	$(PYTEST) --numprocesses 2 --dist worksteal

# Needs root, strace, pdflatex, and the Debian packages that slurm/throwaway_cluster.py names.
test-cluster: $(DEV_READY)
	$(BIN)/python -m compileall -q hpc_retina # the cluster's user cannot write here
	$(ON_CLUSTER) --accounting $(PYTEST) -p no:cacheprovider -m 'slurm and not drill'

# Every cluster test, the slow ones too, on a cluster without accounting.
drill: $(DEV_READY)
	$(BIN)/python -m compileall -q hpc_retina
	$(ON_CLUSTER) $(PYTEST) -p no:cacheprovider -m 'slurm and not accounting'

test-install: $(DEV_READY)
	$(PYTEST) -m install

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

$(TORCH_READY): | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt \
		--extra-index-url https://download.pytorch.org/whl/$(TORCH) \
		"$$(grep '^torch==' constraints.txt)+$(TORCH)"
	rm -f .venv/.torch-*
	touch $@

$(READY): pyproject.toml constraints.txt $(if $(TORCH),$(TORCH_READY)) | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(DEV_READY): $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
