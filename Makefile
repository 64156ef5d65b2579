# Each target sets up what it needs in .venv. They need Python 3.11 or newer and a C++20 compiler.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

BIN := .venv/bin
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp')
BUILD_INPUTS := $(CXX_FILES) CMakeLists.txt pyproject.toml

.PHONY: serve test lint format arm-tools

serve: .venv/installed
	$(BIN)/logprobe serve $(MODEL) $(FLAGS)

test: lint arm-tools
	$(BIN)/pytest

lint: .venv/developed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/developed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

# The NEON kernels are tested under emulation. Where these cannot be installed, that test is skipped.
arm-tools:
	@if ! { command -v qemu-aarch64 && command -v aarch64-linux-gnu-g++; } >/dev/null \
		&& [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && apt-get install -y -qq --no-install-recommends qemu-user g++-aarch64-linux-gnu; \
	fi

.venv/created:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	touch $@

.venv/installed: .venv/created $(BUILD_INPUTS)
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/developed: .venv/created $(BUILD_INPUTS)
	$(BIN)/pip install --quiet --group test
	$(BIN)/pip install --quiet --editable . -Ccmake.define.LOGPROBE_DEVELOP=ON
	touch .venv/installed $@
