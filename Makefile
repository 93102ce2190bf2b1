PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin/python
NEED_SERVERS := backlog cluster durable fleet hosted hot-actor processes stored waiting

# Tests start many processes, which would each compile every library afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test quick quick-tests newest docs lint format demo demo-cluster chaos bench compare

# Many tests wait on a server or a lease, so two cores keep four workers busy.
test: .venv/.dev
	$(MAKE) --jobs 2 --output-sync lint docs
	sh tests/install_programs.sh
	$(BIN)/pytest -n 4 --dist worksteal
	$(MAKE) newest

quick: .venv/.dev
	$(MAKE) --jobs 2 --output-sync --keep-going --no-print-directory lint quick-tests

quick-tests: .venv/.dev
	$(BIN)/pytest -n 4 --dist worksteal --quick -q -rfE

newest: | $(BIN)/python
	sh tests/newest_python.sh $(BIN)/python

docs: .venv/.dev
	$(BIN)/python docs/tools/build_site.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

demo: .venv/.local
	$(BIN)/python examples/demo.py $(if $(MODEL),--model '$(MODEL)')

demo-cluster: .venv/.cluster
	$(BIN)/python examples/cluster_demo.py

chaos: .venv/.dev
	sh tests/install_programs.sh
	GREENROOM_CHAOS=full $(BIN)/pytest -s tests/state/test_second_run.py tests/teams/test_simulation.py tests/runtime/cluster/test_chaos.py tests/runtime/durable/test_money.py

# ONLY names some benches. They are only printed, unless WRITE=1 puts their rows in docs/background/performance.md.
bench: .venv/.dev .venv-peers/.installed $(if $(filter durable,$(or $(ONLY),durable)),.venv-peers/.restate)
	$(if $(filter $(NEED_SERVERS),$(or $(ONLY),cluster)),sh tests/install_programs.sh)
	$(BIN)/python benchmarks/speed/run.py $(PEERS) $(ONLY) $(if $(WRITE),--write)

compare: .venv/.dev .venv-peers/.installed
	$(BIN)/python benchmarks/compare/run.py $(PEERS)

.venv-peers/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	$(PEERS) -m pip install --quiet --requirement $<
	@touch $@

# Its makers publish Restate's server on npm. Its only install script reports the install to a third party.
.venv-peers/.restate: | .venv-peers/.installed
	command -v npm >/dev/null || sh tests/install_programs.sh
	npm install --prefix .venv-peers --no-save --no-package-lock --ignore-scripts --no-audit --no-fund \
		--loglevel error @restatedev/restate-server@1.8.1
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each extra: `.venv/.local` installs `.[local]`.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
