PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# pip compiles nothing here, so the modules that are used must be compiled once, and not by every process.
unexport PYTHONDONTWRITEBYTECODE
# Public data for the benchmarks. Tests that need it skip without it.
SHARED ?= ../shared
export SAFEDECODE_SHARED := $(abspath $(SHARED))

# On Linux the usual torch brings gigabytes of CUDA, which a machine with no GPU does not need.
CPU_TORCH := torch==2.13.0+cpu
CPU_TORCH_INDEX := https://download.pytorch.org/whl/cpu
LOWEST_TRANSFORMERS := $(shell sed -n 's/.*"transformers>=\([0-9.]*\).*/\1/p' pyproject.toml)

DEMO_MODEL := HuggingFaceTB/SmolLM2-360M-Instruct
DEMO_PROMPT := Extract the people as a JSON array with name, job and city. \
	Ana Kowalczyk is a carpenter in Thessaloniki. Rui Kowalczyk is a carpenter in Thessaloniki. \
	Eva Kowalczyk is a baker in Thessaloniki.

# llama-cpp-python takes nine minutes to compile. This release of it fits conda-forge's build of llama.cpp.
LLAMA := $(abspath $(VENV))/llama
PREBUILT_LLAMA := llama.cpp=9222=cpu*
PREBUILT_BINDINGS := llama-cpp-python==0.3.24
WITH_LLAMA = $(if $(wildcard $(LLAMA)/lib),LLAMA_CPP_LIB_PATH=$(LLAMA)/lib PYTHONPATH=$(LLAMA)/bindings)
NEWEST := $(VENV)-newest
CORE_TESTS := tests/reading tests/schema/test_check.py tests/schema/test_keywords.py

.PHONY: demo test lint fuzz llama test-newest test-lowest test-vllm bench bench-quick bench-speed

demo: $(READY)
	$(BIN)/safedecode compare "$(DEMO_PROMPT)" --model $(DEMO_MODEL) --repetition-penalty 1.3 --max-new-tokens 150

test: $(READY)
	$(WITH_LLAMA) $(BIN)/pytest -n 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

fuzz: $(READY)
	$(BIN)/pytest -n 2 -m hypothesis --hypothesis-profile fuzz

# The llama extra, without which `make test` skips the tests of GGUF models.
llama: $(READY)
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(LLAMA) --channel conda-forge '$(PREBUILT_LLAMA)' \
		&& CMAKE_ARGS=-DLLAMA_BUILD=OFF $(BIN)/pip install --quiet --no-deps --target $(LLAMA)/bindings $(PREBUILT_BINDINGS); \
	else \
		$(BIN)/pip install --quiet --editable ".[llama]"; \
	fi

# Patterns are read with private parts of `re`, which any release of Python may change. These tests need no torch.
test-newest:
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix ./$(NEWEST) --channel conda-forge python pip; \
	else \
		$(PYTHON) -m venv $(NEWEST); \
	fi
	$(NEWEST)/bin/python -m pip install --quiet --no-compile pytest hypothesis markdown-it-py \
		$$(sed -n '/^dependencies/,/^]/s/^ *"\(.*\)",/\1/p' pyproject.toml | grep -vE '^(torch|outlines)')
	$(NEWEST)/bin/python --version
	$(NEWEST)/bin/python -m pytest $(CORE_TESTS)

# The tests that touch transformers, with the lowest version that we declare in front of the newest.
test-lowest: $(READY)
	$(BIN)/pip install --quiet --no-compile --upgrade --target $(VENV)/lowest "transformers==$(LOWEST_TRANSFORMERS)"
	PYTHONPATH=$(VENV)/lowest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest -m "not real_model" \
		tests/hosts/transformers tests/test_vocabulary.py

test-vllm:
	tests/hosts/vllm/engine/run

bench: $(READY)
	$(BIN)/python -m benchmarks.quality --shared $(SHARED)

bench-quick: $(READY)
	$(BIN)/python -m benchmarks.quality --shared $(SHARED) --quick

bench-speed: $(READY)
	$(BIN)/python -m benchmarks.speed --shared $(SHARED)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		$(BIN)/pip install --quiet --no-compile "$(CPU_TORCH)" 2>/dev/null \
		|| $(BIN)/pip install --quiet --no-compile "$(CPU_TORCH)" --index-url $(CPU_TORCH_INDEX); \
	fi
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@
