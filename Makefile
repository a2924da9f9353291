PYTHON ?= python3
BIN := .venv/bin
# Any torch from 2.6 works. This is the release that the tests have run on.
TORCH ?= torch==2.13.0

DEVICE ?= cuda

.PHONY: demo test test-all docs examples lint test-benchmarks test-gpu test-servers test-lowest

demo: .venv/demo-installed
	$(BIN)/iter-plugins demo

# For each commit.
test: .venv/dev-installed
	$(BIN)/pytest -q -n 2 -m "not slow"

test-all: test
	$(BIN)/pytest -q -n 2 -m slow

docs: .venv/dev-installed
	$(BIN)/mkdocs build --strict

# Runs the notebooks and the README's code.
examples: .venv/dev-installed
	$(BIN)/pytest -q tests/examples

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Runs every script in benchmarks/ on a tiny input. Needs ripgrep, or micromamba to get it.
test-benchmarks: .venv/benchmarks-installed
	command -v rg || test -x .tools/bin/rg || micromamba create -q -y -p ./.tools -c conda-forge ripgrep
	PATH="$$PATH:$(CURDIR)/.tools/bin" $(BIN)/pytest -q tests/benchmarks

# Needs no download but packages. MODEL= names real weights of ITER's kind, and DEVICE= one GPU, or mps.
test-gpu:
	@test $(DEVICE) = mps || nvidia-smi -L || { echo "There is no CUDA GPU here. make test runs these checks on the CPU."; exit 1; }
	$(MAKE) .gpu/installed
	.gpu/bin/pytest -q tests/devices --device $(DEVICE) $(if $(MODEL),--model $(MODEL))
	.gpu/bin/python benchmarks/devices.py --device $(DEVICE) $(if $(MODEL),--model $(MODEL))

# Starts OpenSearch, PostgreSQL and Valkey on loopback. Needs micromamba.
test-servers: .venv/servers-installed
	$(BIN)/pytest -q --cluster new tests/servers tests/index/test_backends.py \
		tests/index/test_tenants.py tests/index/test_identity.py

# The tests, with each of our own dependencies at its lower bound. torch stays as above.
test-lowest:
	$(PYTHON) -m venv --clear .lowest
	.lowest/bin/pip install --quiet --upgrade pip '$(TORCH)'
	.lowest/bin/python tests/lower_bounds.py > .lowest/bounds.txt
	.lowest/bin/pip install --quiet --constraint .lowest/bounds.txt --editable '.[test]'
	.lowest/bin/pytest -q -rs

# The two builds of FAISS write over each other's files, so the GPU's has its own environment.
.gpu/installed: pyproject.toml
	$(PYTHON) -m venv --clear .gpu
	.gpu/bin/pip install --quiet --editable '.[train]' pytest pytest-asyncio
	test $(DEVICE) = mps || .gpu/bin/pip uninstall --quiet --yes faiss-cpu
	test $(DEVICE) = mps || .gpu/bin/pip install --quiet faiss-gpu
	touch $@

.venv/benchmarks-installed: .venv/dev-installed
	$(BIN)/pip install --quiet --editable '.[benchmarks]'
	touch $@

.venv/servers-installed: .venv/dev-installed
	$(BIN)/pip install --quiet --editable '.[servers]'
	test -x .servers/bin/valkey-server || micromamba create -q -y -p ./.servers -c conda-forge opensearch postgresql pgvector valkey-server
	touch $@

.venv/made:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	touch $@

.venv/torch-installed: .venv/made
	$(BIN)/pip install --quiet '$(TORCH)'
	touch $@

.venv/demo-installed: pyproject.toml .venv/made
	$(BIN)/pip install --quiet --editable '.[langchain]'
	touch $@

.venv/dev-installed: pyproject.toml .venv/torch-installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
