PYTHON ?= python3
BIN := .venv/bin
KERNELS := $(shell find kernels -type f -not -name '*.pyc')
GPU_RUNTIME ?= onnxruntime-gpu[cuda,cudnn]==1.32.0
GPU_PEER ?= onnxruntime-genai-cuda==0.18.0
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# Python compiles the few modules that are imported much sooner than pip compiles them all.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --no-compile

.PHONY: setup demo lint foreign sanitized test test-large test-gpu bench

setup: .venv/installed

.venv/requirements: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -r $<
	touch $@

.venv/installed: .venv/requirements pyproject.toml $(KERNELS)
	$(INSTALL) --no-build-isolation -c requirements-dev.txt -e '.[export,mlir,serve]'
	touch $@

demo: setup
	$(BIN)/edgellm export $(DEMO_MODEL) -o build/demo/smol
	$(BIN)/edgellm quantize build/demo/smol -o build/demo/smol-int4 --precision int4
	$(BIN)/edgellm drift build/demo/smol-int4 --html build/demo/drift.html
	$(BIN)/edgellm run build/demo/smol-int4 "What is the capital of France?" --max-tokens 100

lint: .venv/requirements
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(filter-out %.txt %.py,$(KERNELS))

# The oldest ONNX Runtime that bundles claim to run on, with the NumPy that JetPack 6 has.
build/oldest-runtime/installed: .venv/requirements
	$(INSTALL) --upgrade --no-deps --target $(@D) onnxruntime==1.23.2 numpy==1.26.4
	touch $@

# Optimum needs an older transformers, so it lies over the environment only where it is used.
build/optimum/installed: benchmarks/peers/optimum.txt .venv/requirements
	$(INSTALL) --upgrade --no-deps --target $(@D) -r $<
	touch $@

# They ask for many packages that the parts we compare with never use.
build/references/installed: tests/references.txt .venv/requirements
	$(INSTALL) --upgrade --no-deps --target $(@D) -r $<
	touch $@

PYTEST := $(BIN)/pytest --numprocesses 2
OVERLAYS := $(patsubst %,build/%/installed,oldest-runtime optimum references)

# The kernels for other machines, and under AddressSanitizer. Built here, they hold up no worker.
FOREIGN := --no-print-directory --silent -f tests/kernels/foreign.mk CMAKE=$(BIN)/cmake
foreign: .venv/requirements
	$(MAKE) $(FOREIGN)

sanitized: .venv/requirements
	$(MAKE) $(FOREIGN) sanitized

test:
	$(MAKE) --jobs=2 setup lint foreign $(OVERLAYS)
	$(PYTEST) --dist worksteal -m 'not large' $(ARGS)

# The tests that need gigabytes of disk form a group, which one worker runs.
test-large:
	$(MAKE) --jobs=2 setup foreign sanitized $(OVERLAYS)
	$(PYTEST) --dist loadgroup -m large $(ARGS)

# On a machine with a GPU. It has its own environment, since the two ONNX Runtime wheels conflict.
build/gpu/installed: requirements-dev.txt pyproject.toml $(KERNELS)
	$(PYTHON) -m venv $(@D)
	grep -v '^onnxruntime==' $< > $(@D)/requirements.txt
	$(@D)/bin/pip install --quiet -r $(@D)/requirements.txt '$(GPU_RUNTIME)'
	$(@D)/bin/pip install --quiet --no-build-isolation --no-deps -e .
	$(@D)/bin/pip install --quiet --no-deps '$(GPU_PEER)' || echo "Going on without $(GPU_PEER)"
	touch $@

test-gpu: build/gpu/installed build/references/installed
	-build/gpu/bin/edgellm doctor
	EDGELLM_TEST_GPU=1 build/gpu/bin/pytest tests/kernels tests/devices/test_gpu_bundles.py \
		tests/test_encoder_ladder.py -k '(cuda or webgpu) and not idle' $(ARGS)
	build/gpu/bin/python -m benchmarks.gpu | tee build/gpu/report.md

build/peers/installed: benchmarks/peers/peers.txt
	$(PYTHON) -m venv $(@D)
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(@D)/bin/pip install --quiet --no-cache-dir -r $<
	touch $@

# The same llama.cpp for `--avx2`. It lies over the peers' environment.
AVX2_ONLY := -DGGML_NATIVE=OFF $(foreach set,SSE42 AVX AVX2 BMI2 FMA F16C,-DGGML_$(set)=ON)
build/llama-avx2/installed: benchmarks/peers/peers.txt build/peers/installed
	CMAKE_ARGS="$(AVX2_ONLY) -DLLAVA_BUILD=OFF" build/peers/bin/pip install --quiet --no-cache-dir \
		--upgrade --no-deps --target $(@D) --no-binary llama-cpp-python $$(grep '^llama-cpp-python' $<)
	touch $@

# OpenVINO and NNCF send usage data if their telemetry package is there, and run without it.
# Text models need no torchvision, whose wheel breaks transformers beside a CPU-only Torch.
build/openvino/installed: benchmarks/peers/openvino.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile -r $<
	$(@D)/bin/pip uninstall --quiet --yes openvino-telemetry torchvision
	touch $@

build/llama-tools/installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge 'llama.cpp=9222=cpu*'
	touch $@

PEERS := optimum peers openvino llama-tools $(if $(filter --avx2,$(ARGS)),llama-avx2)
bench: setup $(PEERS:%=build/%/installed)
	$(BIN)/python -m benchmarks $(ARGS)
