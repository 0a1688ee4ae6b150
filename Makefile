# Each target makes the environment that it needs, from the tested versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# tokenizers 0.23, transformers, TRL and PyTorch, which go in front of the environment for a second pass.
OLDER := $(VENV)/tokenizers-0.23
OLDER_VERSIONS := tokenizers==0.23.3 transformers==5.27.1 torch==2.13.0 torchdata==0.11.0 trl==1.21.0 datasets==5.2.0 accelerate==1.16.0
# What the extra `cache` installs: Beam, and an older sentencepiece and pyarrow.
BEAM := $(VENV)/beam
BEAM_VERSIONS := 'apache-beam[dask]==2.79.0' sentencepiece==0.2.2
# The last sentencepiece that breaks ties as TensorFlow Text does.
OLD_SENTENCEPIECE := $(VENV)/sentencepiece-0.2.1
# The install for reading, with no TensorFlow or JAX.
READING := $(VENV)/reading
# Nothing is compiled in advance, since most of what is installed is never imported. Python keeps what it does import.
unexport PYTHONDONTWRITEBYTECODE
PIP_INSTALL := $(BIN)/python -m pip install --quiet --no-compile
# uv is several times as fast. It doesn't read pip's settings, which may say where a CPU build of PyTorch is.
UV_INSTALL := $(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python
# Runs a command in a network of its own, from which no request can reach a real bucket. It needs iproute2.
ONLY_LOOPBACK := unshare -rn sh -c 'ip link set lo up && exec "$$@"' sh
WORKERS ?= 2
PYTEST := $(BIN)/python -m pytest --workers=$(WORKERS)
PLAIN := not transformers and not t5x and not buckets and not beam

.PHONY: demo test test-slow test-buckets test-beam test-transformers test-sentencepiece test-reading lint side-checks api environments constraints

demo: $(VENV)/.package
	$(BIN)/seqio-vocabs demo

# With SLOW=1 it runs the slow tests too, in the same pass, so that they share their tokenizers and fixtures.
test: $(VENV)/.dev
	$(PYTEST) -m '$(if $(SLOW),,not slow and )$(PLAIN)'

test-slow: $(VENV)/.dev
	$(PYTEST) -m 'slow and $(PLAIN)'

test-buckets: $(VENV)/.dev
	$(ONLY_LOOPBACK) $(PYTEST) -m 'buckets and not beam' tests/buckets

test-beam: $(VENV)/.dev $(BEAM)/.done
	PYTHONPATH=$(abspath $(BEAM)) $(ONLY_LOOPBACK) $(PYTEST) -m beam tests/cache tests/cli tests/seqio_adapters/handwritten tests/buckets

test-transformers: $(VENV)/.dev $(OLDER)/.done
	PYTHONPATH=$(abspath $(OLDER)) $(PYTEST) -m 'library or transformers'

test-sentencepiece: $(VENV)/.dev
	$(UV_INSTALL) --target $(OLD_SENTENCEPIECE) sentencepiece==0.2.1
	PYTHONPATH=$(abspath $(OLD_SENTENCEPIECE)) $(BIN)/python -m pytest tests/tokenizer/engines/test_sentencepiece_versions.py \
		tests/seqio_adapters/vocabularies/test_sentencepiece.py tests/migrations/test_stored_vocabularies.py

# The full environment caches a folder of text, and the small one reads it.
test-reading: $(VENV)/.package $(READING)/.done
	$(READING)/bin/python -m pip install --quiet --no-deps --force-reinstall .
	folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && mkdir "$$folder/data" && \
	cp tasks/data/text.jsonl "$$folder/data" && \
	$(BIN)/seqio-vocabs cache --vocab tasks/data/tokenizer.model --data "$$folder/data" --name web \
		--output_cache_dir "$$folder/cache" && \
	$(READING)/bin/python -I tests/small_install.py "$$folder/cache/web" tasks/data/text.jsonl tasks/data/tokenizer.model

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy seqio_vocabs tasks
	$(BIN)/lint-imports
	$(BIN)/python docs/write_api.py --check

# The checks that take little memory, one at a time. .ci/run has them fill the time in which the main tests wait.
side-checks: $(VENV)/.dev
	$(MAKE) -j 1 test-buckets test-beam lint demo test-reading test-sentencepiece WORKERS=1

# Writes docs/api.md from the docstrings.
api: $(VENV)/.dev
	$(BIN)/python docs/write_api.py

# All that the checks install. With -j they are made side by side.
environments: $(VENV)/.dev $(BEAM)/.done $(OLDER)/.done $(READING)/.done

# Takes the newest versions that resolve, as a plain install does. Run .ci/run before committing them.
constraints:
	$(PYTHON) -m venv --clear $(VENV)
	$(PIP_INSTALL) -e '.[dev]'
	$(BIN)/python -m pip freeze --exclude seqio-vocabs > constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(PIP_INSTALL) uv==0.13.15

$(VENV)/.package: setup.py constraints.txt | $(BIN)/uv
	$(UV_INSTALL) -c constraints.txt -e .
	touch $@

$(VENV)/.dev: setup.py constraints.txt | $(BIN)/uv
	$(UV_INSTALL) -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/.package

$(BEAM)/.done: constraints.txt | $(BIN)/uv
	grep -Ev '^(protobuf|pyarrow|sentencepiece)==' constraints.txt > $(VENV)/beam.txt
	$(UV_INSTALL) --target $(BEAM) -c $(VENV)/beam.txt $(BEAM_VERSIONS)
	touch $@

$(OLDER)/.done: constraints.txt | $(BIN)/python
	grep -v '^tokenizers==' constraints.txt > $(VENV)/older.txt
	$(PIP_INSTALL) --upgrade --no-warn-conflicts --target $(OLDER) -c $(VENV)/older.txt $(OLDER_VERSIONS)
	touch $@

$(READING)/.done: requirements-reading.txt constraints.txt | $(BIN)/python
	$(PYTHON) -m venv --clear $(READING)
	$(READING)/bin/python -m pip install --quiet -c constraints.txt -r requirements-reading.txt
	touch $@
