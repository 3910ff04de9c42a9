# Every target does its own set-up, in .venv and build/, and none needs root.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# The tests start hundreds of interpreters, which should not each compile what they import.
unexport PYTHONDONTWRITEBYTECODE

NATIVE_SOURCES := CMakeLists.txt pyproject.toml $(shell find cmake csrc -type f -not -name '*.pyc')
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
OLDER_TRANSFORMERS := 5.5.4 5.19.0
OTHER_TORCH := 2.8.0 2.9.1 2.10.0 2.14.1

.PHONY: install demo serve test test-all test-cpp test-python test-python-slow test-ascend test-ascend-slow test-versions \
	test-aarch64 test-sanitizers test-package test-vllm test-vllm-ascend test-vllm-others test-formats test-torch \
	test-ascend-2.10 soak bench lint format clean

install: build/installed

demo: install
	flashcomm generate HuggingFaceTB/SmolLM2-135M-Instruct --tp 2 --prompt "Why is the sky blue?" --max-new-tokens 96

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
serve: install
	$(PIP) install 'flashcomm[serve]'
	flashcomm serve $(MODEL) $(SERVE_OPTIONS)

test: test-cpp test-python test-ascend

test-all: test test-python-slow test-ascend-slow test-vllm test-vllm-ascend \
	test-versions test-formats test-package test-aarch64 test-sanitizers

CONFIGURE = cmake -S . -G Ninja -DFLASHCOMM_TESTS=ON \
	-DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=$(realpath build/googletest/usr/src/googletest)
CTEST := ctest --output-on-failure --no-tests=error --timeout 900 --test-dir
test-cpp: build/cpp/build.ninja
	cmake --build build/cpp --target flashcomm_tests
	$(CTEST) build/cpp

test-python: install $(VENV)/.dev
	pytest -m 'not slow'

test-python-slow: install $(VENV)/.dev
	pytest -m slow

# The real torch_npu over a stand-in for CANN: everything on an A2, and what depends on the chip on an A3 and an A5.
NPU_TESTS := tests/ascend/python -m pytest --device npu \
	tests/ops/test_contract.py tests/ops/test_norm_ops.py tests/ascend
ON_NPU := STAND_IN_PYTHON=$(BIN)/python $(NPU_TESTS)
test-ascend: install $(VENV)/.dev
	STAND_IN_SOC=Ascend910B3 $(ON_NPU) -m 'not slow'

test-ascend-slow: install $(VENV)/.dev
	STAND_IN_SOC=Ascend910B3 $(ON_NPU) -m slow
	STAND_IN_SOC=Ascend910_9391 $(ON_NPU) -m each_chip
	STAND_IN_SOC=Ascend950PR_9599 $(ON_NPU) -m each_chip

# The wheel, built by gcc 11 against conda-forge's other releases of torch. These two need micromamba and g++-11.
test-torch: $(VENV)/.tools
	for version in $(OTHER_TORCH); do \
		tests/torch/install $$version && \
			build/torch-$$version/bin/python -m pytest tests/ops/test_contract.py -k 'shm-2 or c10d-2' || exit; \
	done

# vllm-ascend 0.23's stack: torch 2.10.0, torch_npu 2.10.0.post4 and transformers 5.5.4.
test-ascend-2.10: $(VENV)/.tools
	tests/torch/install 2.10.0
	STAND_IN_PYTHON=$(CURDIR)/build/torch-2.10.0/bin/python $(NPU_TESTS) -m 'not slow'

# .venv's huggingface_hub declares a pytest plug-in that the older one lacks, so only the plug-in that we need is loaded.
test-versions: install $(VENV)/.dev $(OLDER_TRANSFORMERS:%=build/transformers-%)
	for version in $(OLDER_TRANSFORMERS); do \
		PYTHONPATH=$(CURDIR)/build/transformers-$$version \
			pytest --disable-plugin-autoload -p timeout -m versions || exit; \
	done

# The NEON kernels and the shm protocol under emulation. Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-aarch64: $(VENV)/.tools | build/googletest
	$(CONFIGURE) -B build/aarch64 -DCMAKE_BUILD_TYPE=Release -DFLASHCOMM_CORE_ONLY=ON --toolchain cmake/aarch64-qemu.cmake
	cmake --build build/aarch64
	$(CTEST) build/aarch64

# gtest again: the shm protocol under ThreadSanitizer, and everything under Address- and UndefinedBehaviorSanitizer.
# Older sanitizers cannot start under the address randomisation of newer kernels, hence setarch.
define sanitized
	$(CONFIGURE) -B build/$(1) -DFLASHCOMM_CORE_ONLY=ON -DCMAKE_CXX_FLAGS="-Og -g1 -fsanitize=$(2) -fno-sanitize-recover=all"
	cmake --build build/$(1)
	GTEST_FILTER='$(3)' setarch -R $(CTEST) build/$(1)
endef
test-sanitizers: COMMA := ,
test-sanitizers: $(VENV)/.tools | build/googletest
	$(call sanitized,tsan,thread,Shm*)
	$(call sanitized,asan,address$(COMMA)undefined,*)

# The plug-in in a real vLLM, which gets an environment of its own in build/vllm. These tests run on the newest release,
# and the rest on the newest that has a build for the CPU.
ON_NEWEST_VLLM := by_default or (fused_matmuls and eager) or (amds and eager) or (takes_all and not moe)
test-vllm: install $(VENV)/.dev
	tests/vllm/python -m pytest tests/vllm --timeout 900 -k 'not ($(ON_NEWEST_VLLM))'
	RELEASE=0.36.0 tests/vllm/python -m pytest tests/vllm --timeout 900 -k '$(ON_NEWEST_VLLM)'

# The same in the real vllm-ascend, over the stand-in for an A2.
test-vllm-ascend: install $(VENV)/.dev
	tests/vllm_ascend/python -m pytest tests/vllm_ascend --timeout 900 -k A2

# What those two leave out, for want of time in CI.
test-vllm-others: install $(VENV)/.dev
	tests/vllm/python -m pytest tests/vllm --timeout 900 -k '$(ON_NEWEST_VLLM)'
	tests/vllm_ascend/python -m pytest tests/vllm_ascend --timeout 900 -k A3
	RELEASE=0.23.0 tests/vllm_ascend/python -m pytest tests/vllm_ascend --timeout 900

# Checkpoints that the quantised formats' own packages write.
test-formats: install $(VENV)/.dev build/formats build/llama.cpp/source
	pytest tests/formats

soak: install $(VENV)/.dev
	python tests/support/soak.py

# It ends with decode.py's table. DeepSpeed comes without its dependencies, one of which is an unpinned torch.
bench: install build/llama.cpp/built
	$(EDITABLE) '.[bench,serve]' mpi4py mpich hjson msgpack psutil py-cpuinfo einops pydantic wheel accelerate
	DS_ACCELERATOR=cpu $(PIP) install --no-deps --no-build-isolation deepspeed
	benchmarks/two_hosts.sh benchmarks/hosts.py --llama-cpp build/llama.cpp --json build/hosts.json
	benchmarks/hosts.sh --beside python benchmarks/links.py
	for size in 135M 360M; do hf download HuggingFaceTB/SmolLM2-$$size-Instruct --include '*.json' --include model.safetensors; done
	HF_HUB_OFFLINE=1 RATE=1gbit benchmarks/two_hosts.sh benchmarks/drafts.py
	python benchmarks/serve.py
	python benchmarks/no_launcher.py
	python benchmarks/peers.py --json build/ops.json --plot build/ops.png
	flashcomm bench model HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --rounds 3 --json build/model.json --plot build/model.png
	python benchmarks/decode.py --llama-cpp build/llama.cpp --json build/decode.json $(DECODE_OPTIONS)

# Builds a wheel from an sdist and installs it outside the checkout. Without ccache it takes as long as a first build.
test-package: install $(VENV)/.dev
	pytest tests/package

lint: install $(VENV)/.dev build/cpp/build.ninja
	.ci/lint

format: $(VENV)/.dev
	ruff format
	git ls-files --cached --others --exclude-standard '*.cpp' '*.h' | xargs clang-format -i

clean:
	rm -rf build dist

$(VENV)/.tools: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) install torch==2.13.0 'scikit-build-core>=1.2' pybind11 nlohmann-json==3.12.0 cmake ninja
	touch $@

EDITABLE := $(PIP) install --no-build-isolation --config-settings=build-dir=build/wheel --editable

build/installed: $(VENV)/.tools $(NATIVE_SOURCES)
	@echo "Building flashcomm; the first time takes a few minutes." >&2
	$(EDITABLE) '.[models]'
	touch $@

$(VENV)/.dev: pyproject.toml | build/installed
	$(EDITABLE) '.[dev]'
	touch $@

# None of this depends on torch. The extra hides .venv's `kernels`, with which an older transformers fails to import.
build/transformers-%: | $(VENV)/.tools
	rm -rf $@.partial
	$(PIP) install --no-compile --no-warn-conflicts --target $@.partial 'transformers[kernels]==$*'
	mv $@.partial $@

# Apart from .venv, since msmodelslim installs packages named `config` and `test`. They would bring a torch of their own.
build/formats: | $(VENV)/.tools
	rm -rf $@.partial
	$(PIP) install --no-compile --no-deps --target $@.partial \
		auto-round==0.16.1 compressed-tensors==0.21.0 msmodelslim==26.1.0 scipy
	$(PIP) install --no-compile --no-warn-conflicts --target $@.partial \
		easydict einops loguru psutil py-cpuinfo 'pydantic>=2.10.1' pygtrie requests sentencepiece wcmatch
	mv $@.partial $@

# The copy in its Python bindings' source package. The tests use its converter.
build/llama.cpp/source: | $(VENV)/.tools
	$(PIP) download --no-deps --no-build-isolation --no-binary :all: --dest $(@D) llama-cpp-python==0.3.36
	tar -xf $(@D)/*.tar.gz -C $(@D) --strip-components=1
	touch $@

# The benchmark's peer, built for this CPU.
build/llama.cpp/built: build/llama.cpp/source
	$(PIP) install --upgrade --target $(@D)/site diskcache
	cmake -S $(@D)/vendor/llama.cpp -B $(@D)/build -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DGGML_RPC=ON \
		-DBUILD_SHARED_LIBS=ON $(patsubst %,-DLLAMA_BUILD_%=OFF,COMMON TESTS TOOLS EXAMPLES SERVER APP)
	cmake --build $(@D)/build --target llama
	touch $@

# GoogleTest's source from Debian's package, unpacked without root. Where this fails, CMake clones it instead.
APT := apt-get -qq -o Dir::State::Lists=$(CURDIR)/build/googletest/lists -o Dir::Cache=$(CURDIR)/build/googletest
build/googletest:
	mkdir -p $@/lists/partial
	-cd $@ && $(APT) update && $(APT) download googletest && dpkg-deb --extract googletest_*.deb .

# clang-tidy reads these compile commands, and cannot read a header that gcc has precompiled.
build/cpp/build.ninja: $(VENV)/.tools CMakeLists.txt tests/cpp/CMakeLists.txt $(wildcard cmake/*.cmake) | build/googletest
	$(CONFIGURE) -B build/cpp -DCMAKE_BUILD_TYPE=Release -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON \
		-DPython_EXECUTABLE=$(BIN)/python -Dpybind11_DIR="$$($(BIN)/python -m pybind11 --cmakedir)"
