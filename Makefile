PYTHON ?= $(firstword $(shell for p in python3 python3.12 python3.11; do \
	$$p -c 'import sys; assert (3, 11) <= sys.version_info[:2] <= (3, 12)' 2>/dev/null && echo $$p; done))
BIN := .venv/bin
# The build of torch: cpu, cu126 or cu130. By default it follows the machine's driver.
TORCH ?= auto

.PHONY: setup setup-node train test test-cluster lint bench gpu-wheels

setup: .venv/.installed

# The installer, mypy and the import rules name a package after its folder, and a clone may have any name.
.venv/package/playfield:
	mkdir -p $(@D)
	ln -s ../.. $@

# Without the tools for development, ONNX or W&B.
setup-node: .venv/.installed-node

.venv/.installed: EXTRAS := dev onnx wandb
.venv/.installed .venv/.installed-node: pyproject.toml constraints.txt | .venv/package/playfield
	@test -n "$(PYTHON)" || { echo "Playfield needs Python 3.11 or 3.12; name one with PYTHON=" >&2; exit 2; }
	$(PYTHON) -m venv .venv
	PYTHONPATH=.venv/package $(BIN)/python -m playfield.cluster.deploy.install --torch=$(TORCH) $(EXTRAS)
	touch $@

train: setup
	exec $(BIN)/python launch.py --algo rainbow $(ARGS)

# Two files at a time, so threads must not spin while they wait. In their own order, the slow ones
# with few tests start early.
test: setup
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# Needs root, sshd, rsync, iproute2 and Prometheus. The test hosts install from the wheels fetched here.
test-cluster: setup
	export HOSTS_FOLDER=$$(mktemp -d -p /var/tmp) && trap 'rm -rf $$HOSTS_FOLDER' EXIT && \
	$(BIN)/python -m pip download --quiet --constraint constraints.txt --dest $$HOSTS_FOLDER/wheels . setuptools && \
	unshare --net --pid --mount-proc --kill-child $(BIN)/pytest -x tests/hosts/check_cluster.py $(ARGS)

# About 35 minutes on two cores, which should be idle. Fails at the end if a target is missed.
bench: setup .venv-peers/.installed .venv-sample-factory/.installed
	status=0; for name in rainbow_speed a2c_speed sample_factory_speed overhead; do \
	$(BIN)/python -m benchmarks.$$name --write-docs $(ARGS) || status=1; done; exit $$status

# For a GPU host with no network. BASELINE names a commit to take along, and time beside this one.
gpu-wheels:
	rm -rf .whl
	$(PYTHON) benchmarks/gpu_wheels.py .whl $(ARGS)
	$(if $(BASELINE),git archive --prefix=.whl/baseline/ $(BASELINE) -- ':!docs' ':!tests' | tar -x)

.venv-%/.installed: benchmarks/peers/%.txt constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --requirement $<
	touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.venv/package $(BIN)/lint-imports
