# Each target creates .venv when it is missing. Python 3.10 to 3.12 and a C++ compiler are needed.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# A file stays on one worker, so that its fixtures are built once.
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-quick lint bench check-gpu install

demo: $(INSTALLED)
	@$(BIN)/fsdp-mt demo

test: $(INSTALLED)
	$(PYTEST)

# The unit tests that are not marked slow, and the few others that are marked quick.
test-quick: $(INSTALLED)
	$(PYTEST) -m quick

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
