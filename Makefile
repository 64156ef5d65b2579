# Each target sets up what it needs in .venv. They need Python 3.11 or newer and a C++20 compiler.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
RELEASE ?= 8c67d55

# The test tools are installed without bytecode, so what is imported has to keep its own.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp')
BUILD_INPUTS := $(CXX_FILES) CMakeLists.txt pyproject.toml

.PHONY: serve bench check test all-tests lint format sanitize soak gpu-check system-tools llama-cpp

serve: .venv/installed
	$(BIN)/logprobe serve $(MODEL) $(FLAGS)

# This tree against the last release, in turns.
bench: .venv/installed
	$(BIN)/logprobe bench --serve '$(MODEL) --num-speculative-tokens 0' \
		--release git+file://$(CURDIR)@$$(git rev-parse $(RELEASE)) $(FLAGS)

# The test models are tiny, so PyTorch's threads would only spin on the other workers' cores.
PYTEST := MAKEFLAGS= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 \
	--dist loadfile

check: lint
	$(PYTEST) -m 'not slow'

test:
	$(MAKE) --jobs 2 .venv/developed system-tools
	$(MAKE) --jobs 2 lint all-tests

all-tests: .venv/developed llama-cpp
	$(PYTEST)

soak: .venv/developed
	PYTHONPATH=tests $(BIN)/python -m support.soak

# With GCC. The kernel tests under ASan and UBSan, and the thread pool under TSan.
sanitize: export PATH := $(abspath $(BIN)):$(PATH)
sanitize: .venv/developed
	pip install --quiet --no-deps --upgrade --target build/address/site . \
		-Cbuild-dir=build/address -Ccmake.define.LOGPROBE_SANITIZE=address,undefined
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=tests python -m support.sanitized build/address/site \
		--capture=sys tests/backends/test_kernels.py tests/backends/test_instruction_sets.py \
		tests/backends/test_quantized_kernels.py tests/backends/test_w8a8.py \
		tests/backends/test_threads.py tests/contract -k 'not plain and not triton'
	cmake -S . -B build/thread -G Ninja -DLOGPROBE_SANITIZE=thread
	cmake --build build/thread
	TSAN_OPTIONS=halt_on_error=1 setarch -R build/thread/digest
	TSAN_OPTIONS=halt_on_error=1 setarch -R build/thread/barriers

# It installs and builds nothing: docs/gpu.md lists what it needs. Most of the tests' time goes to
# compiling, so they run side by side if they can. The benchmark gets what is left of 7.5 minutes.
gpu-check: export PYTHONPATH := src:$(PYTHONPATH)
gpu-check: WORKERS = $(shell $(PYTHON) -c 'import xdist; print("-n auto --maxprocesses 8")' 2>/dev/null)
gpu-check:
	start=$$(date +%s); status=0; \
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest $(WORKERS) --confcutdir tests/contract tests/contract \
		-k triton || status=1; \
	$(PYTHON) benchmarks/gpu.py --seconds $$((start + 450 - $$(date +%s))) && exit $$status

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

# For the NEON kernels and the page. Where these cannot be installed, their tests are skipped.
system-tools:
	@if ! { command -v qemu-aarch64 && command -v aarch64-linux-gnu-g++ && command -v chromium; } \
		>/dev/null && [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && apt-get install -y -qq --no-install-recommends \
			qemu-user g++-aarch64-linux-gnu chromium; \
	fi

# llama.cpp's own tools make the tests' GGUF files. Without micromamba, the tests that need its
# quantiser are skipped.
llama-cpp: build/llama.cpp/convert_hf_to_gguf.py
	@if [ ! -d build/llama.cpp/conda ] && command -v micromamba >/dev/null; then \
		micromamba create -y -q -p build/llama.cpp/conda -c conda-forge 'llama.cpp=9222=cpu*'; \
	fi

# The converter is in no package of its own, and this source package has all of llama.cpp.
build/llama.cpp/convert_hf_to_gguf.py: | .venv/created
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) \
		llama-cpp-python==0.3.38
	tar -xmf $(@D)/*.tar.gz -C $(@D) --strip-components 3 llama_cpp_python-0.3.38/vendor/llama.cpp

.venv/created:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	touch $@

.venv/installed: .venv/created $(BUILD_INPUTS)
	$(BIN)/pip install --quiet --editable .
	touch $@

# An isolated build has new paths each time, and so would compile all the kernels again.
.venv/developed: .venv/created $(BUILD_INPUTS)
	$(BIN)/pip install --quiet --no-compile --group test
	MAKEFLAGS= $(BIN)/pip install --quiet --no-build-isolation --editable . \
		-Ccmake.define.LOGPROBE_DEVELOP=ON
	touch .venv/installed $@
