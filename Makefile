# Each target first builds the environment in .conda/ if it is missing or out of date.
ENV := $(CURDIR)/.conda
STAMP := .conda/.built
PYTHON := "$(ENV)/bin/python"
# Packages in the user's site folder must not shadow the environment's.
export PYTHONNOUSERSITE := 1

.PHONY: env demo test test-slow lint bench gpu-check models

env: $(STAMP)

$(STAMP): environment.yml pyproject.toml scripts/create_env.sh
	sh scripts/create_env.sh "$(ENV)"
	$(PYTHON) -m pip install --quiet --no-deps --no-build-isolation --root-user-action ignore -e .
	touch $@

demo: env
	$(PYTHON) -m acfpn_d2 demo

# The tests' models are too small to keep two threads busy.
test: env
	OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 $(PYTHON) -m pytest -n 2

test-slow: env
	$(PYTHON) -m pytest -m slow -s

lint: env
	"$(ENV)/bin/ruff" check .
	"$(ENV)/bin/ruff" format --check .
	$(PYTHON) -m mypy

bench: env
	$(PYTHON) -m benchmarks.context_block

gpu-check: env
	$(PYTHON) -m scripts.gpu_check

models: env
	$(PYTHON) -m scripts.model_table
