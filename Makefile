# Each target makes the environment that it needs, from the tested versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# tokenizers 0.23, transformers and PyTorch, which go in front of the environment for a second pass.
OLDER := $(VENV)/tokenizers-0.23
INSTALL := $(BIN)/python -m pip install --quiet
# Runs a command in a network of its own, from which no request can reach a real bucket. It needs iproute2.
ONLY_LOOPBACK := unshare -rn sh -c 'ip link set lo up && exec "$$@"' sh
SLOW_TESTS := $(BIN)/python -m pytest -n 2 -m 'slow and not transformers and not t5x and not buckets'

.PHONY: demo test test-slow test-buckets test-transformers lint constraints

demo: $(VENV)/.package
	$(BIN)/seqio-vocabs demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 -m 'not slow and not transformers and not t5x and not buckets'

# A process keeps every tokenizer that it loads, so the tests that load them all get processes of their own.
test-slow: $(VENV)/.dev
	$(SLOW_TESTS) --ignore tests/engines
	$(SLOW_TESTS) tests/engines

test-buckets: $(VENV)/.dev
	$(ONLY_LOOPBACK) $(BIN)/python -m pytest -n 2 -m buckets tests/buckets

test-transformers: $(OLDER)/.done
	PYTHONPATH=$(abspath $(OLDER)) $(BIN)/python -m pytest -n 2 -m 'library or transformers'

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy seqio_vocabs tasks
	$(BIN)/lint-imports

# Takes the newest versions that resolve. Run .ci/run before committing them.
constraints:
	$(PYTHON) -m venv --clear $(VENV)
	$(INSTALL) -e '.[dev]'
	$(BIN)/python -m pip freeze --exclude seqio-vocabs > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.package: setup.py constraints.txt | $(BIN)/python
	$(INSTALL) -c constraints.txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.package
	$(INSTALL) -c constraints.txt -e '.[dev]'
	touch $@

$(OLDER)/.done: $(VENV)/.dev
	grep -v '^tokenizers==' constraints.txt > $(VENV)/older.txt
	$(INSTALL) --upgrade --no-warn-conflicts --target $(OLDER) -c $(VENV)/older.txt 'tokenizers==0.23.3' 'transformers==5.27.1' 'torch==2.13.0'
	touch $@
