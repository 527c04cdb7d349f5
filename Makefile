# Each target creates .venv when it is missing. Python 3.10 to 3.12 and a C++ compiler are needed.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# A file stays on one worker, so that its fixtures are built once.
PYTEST := -m pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-quick lint bench check-gpu check-versions check-oldest check-newest install

demo: $(INSTALLED)
	@$(BIN)/fsdp-mt demo

test: $(INSTALLED)
	$(BIN)/python $(PYTEST)

# The unit tests that are not marked slow, and the few others that are marked quick.
test-quick: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m quick

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# With MULTI30K=DIR, it runs on that corpus instead of made-up text.
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.training $(if $(MULTI30K),--multi30k $(MULTI30K))

# Writes check-gpu.md. PARTS="speed profile" picks from tests, speed, offload, host and profile.
check-gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks.check_gpu $(PARTS) $(if $(MULTI30K),--multi30k $(MULTI30K))

# The quick tests and the demo, on the oldest and on the newest versions that setup.py allows.
check-versions: check-oldest check-newest

check-oldest: PYTHON_VERSION := 3.10
check-oldest: RESOLUTION := lowest-direct
check-newest: PYTHON_VERSION := 3.12
check-newest: RESOLUTION := highest
# The second install adds the tools of the tests, and keeps the versions that the first has chosen.
check-oldest check-newest: check-%: $(INSTALLED)
	$(BIN)/uv venv --clear --python $(PYTHON_VERSION) .venv-$*
	$(BIN)/uv pip install --python .venv-$* --compile-bytecode --resolution $(RESOLUTION) --editable '.[all]'
	$(BIN)/uv pip freeze --python .venv-$* --exclude-editable > .venv-$*/versions.txt
	$(BIN)/uv pip install --python .venv-$* --constraint .venv-$*/versions.txt --editable '.[dev]'
	.venv-$*/bin/python $(PYTEST) -m quick
	.venv-$*/bin/fsdp-mt demo --out .venv-$*/demo

install: $(INSTALLED)

# pip 24.1 and newer reject the metadata of the OmegaConf that fairseq pins.
$(INSTALLED): setup.py requirements.lock fsdp_mt.pth
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 10) <= sys.version_info < (3, 13) else \
		"fsdp-mt needs Python 3.10 to 3.12. Choose one with: make PYTHON=python3.12")'
	@echo "Installing into .venv. fairseq is built from source, so this takes a few minutes."
	@test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@$(BIN)/python -m pip install --quiet pip==24.0
	@$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable '.[dev]'
	@touch $@
