# Every target does its own set-up, in .venv and build/, and none needs root.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

NATIVE_SOURCES := CMakeLists.txt pyproject.toml $(shell find cmake csrc -type f -not -name '*.pyc')
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check

.PHONY: install demo test test-cpp test-python test-ascend test-aarch64 test-sanitizers test-package test-vllm soak \
	bench lint format clean

install: build/installed

demo: install
	flashcomm generate HuggingFaceTB/SmolLM2-135M-Instruct --tp 2 --prompt "Why is the sky blue?" --max-new-tokens 96

test: test-cpp test-python test-ascend

test-cpp: build/cpp/build.ninja
	cmake --build build/cpp --target flashcomm_tests
	ctest --test-dir build/cpp --output-on-failure

test-python: install $(VENV)/.dev
	pytest

# The real torch_npu over a stand-in for CANN: everything on an A2, and what depends on the chip on an A3 and an A5.
ON_NPU := tests/ascend/python -m pytest --device npu tests/python/test_contract.py
test-ascend: install $(VENV)/.dev
	STAND_IN_SOC=Ascend910B3 $(ON_NPU) tests/ascend
	STAND_IN_SOC=Ascend910_9391 $(ON_NPU) tests/ascend/test_routes.py tests/ascend/test_blocks.py
	STAND_IN_SOC=Ascend950PR_9599 $(ON_NPU) tests/ascend/test_routes.py tests/ascend/test_blocks.py

# The NEON kernels and the shm protocol under emulation. Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-aarch64: $(VENV)/.tools
	cmake -S . -B build/aarch64 -G Ninja -DCMAKE_BUILD_TYPE=Release -DFLASHCOMM_TESTS=ON -DFLASHCOMM_CORE_ONLY=ON \
		--toolchain cmake/aarch64-qemu.cmake
	cmake --build build/aarch64
	ctest --test-dir build/aarch64 --output-on-failure

# gtest again: the shm protocol under ThreadSanitizer, and everything under Address- and UndefinedBehaviorSanitizer.
# Older sanitizers cannot start under the address randomisation of newer kernels, hence setarch.
define sanitized
	cmake -S . -B build/$(1) -G Ninja -DFLASHCOMM_TESTS=ON -DFLASHCOMM_CORE_ONLY=ON \
		-DCMAKE_CXX_FLAGS="-Og -g1 -fsanitize=$(2) -fno-sanitize-recover=all"
	cmake --build build/$(1)
	setarch -R build/$(1)/tests/cpp/flashcomm_tests --gtest_brief=1 --gtest_filter='$(3)'
endef
test-sanitizers: COMMA := ,
test-sanitizers: $(VENV)/.tools
	$(call sanitized,tsan,thread,Shm*)
	$(call sanitized,asan,address$(COMMA)undefined,*)

# The plug-in in a real vLLM, which gets an environment of its own in build/vllm.
test-vllm: install
	tests/vllm/python -m pytest tests/vllm

soak: install $(VENV)/.dev
	python tests/python/soak.py

# DeepSpeed comes without its dependencies, one of which is an unpinned torch.
bench: install
	$(EDITABLE) '.[bench]' mpi4py mpich hjson msgpack psutil py-cpuinfo einops pydantic wheel accelerate
	DS_ACCELERATOR=cpu $(PIP) install --no-deps --no-build-isolation deepspeed
	flashcomm bench ops --json build/ops.json --plot build/ops.png
	flashcomm bench model HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --json build/model.json --plot build/model.png

# Builds a wheel from an sdist and installs it outside the checkout, so it takes as long as a first build.
test-package: install $(VENV)/.dev
	pytest tests/package

lint: install $(VENV)/.dev build/cpp/build.ninja
	.ci/lint

format: $(VENV)/.dev
	ruff format
	git ls-files --cached --others --exclude-standard '*.cpp' '*.h' | xargs clang-format -i

clean:
	rm -rf build dist

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(PIP) install torch==2.13.0 'scikit-build-core>=1.2' pybind11 cmake ninja
	touch $@

EDITABLE := $(PIP) install --no-build-isolation --config-settings=build-dir=build/wheel --editable

build/installed: $(VENV)/.tools $(NATIVE_SOURCES)
	@echo "Building flashcomm; the first time takes a few minutes." >&2
	$(EDITABLE) '.[models]'
	touch $@

$(VENV)/.dev: pyproject.toml | build/installed
	$(EDITABLE) '.[dev]'
	touch $@

# clang-tidy reads these compile commands, and cannot read a header that gcc has precompiled.
build/cpp/build.ninja: $(VENV)/.tools
	cmake -S . -B build/cpp -G Ninja -DCMAKE_BUILD_TYPE=Release -DFLASHCOMM_TESTS=ON -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON \
		-DPython_EXECUTABLE=$(BIN)/python -Dpybind11_DIR="$$($(BIN)/python -m pybind11 --cmakedir)"
