PYTHON ?= python3
BIN := .venv/bin
KERNELS := $(shell find kernels -type f)
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: setup demo lint test bench

setup: .venv/installed

.venv/requirements: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r $<
	touch $@

.venv/installed: .venv/requirements pyproject.toml $(KERNELS)
	$(BIN)/pip install --quiet --no-build-isolation -c requirements-dev.txt -e '.[cpu,export]'
	touch $@

demo: setup
	$(BIN)/edgellm export $(DEMO_MODEL) -o build/demo/smol
	$(BIN)/edgellm quantize build/demo/smol -o build/demo/smol-int4 --precision int4
	$(BIN)/edgellm drift build/demo/smol-int4 --html build/demo/drift.html
	$(BIN)/edgellm run build/demo/smol-int4 "What is the capital of France?" --max-tokens 100

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(filter-out %.txt,$(KERNELS))

# The oldest ONNX Runtime that bundles claim to run on, with the NumPy that JetPack 6 has.
build/oldest-runtime/installed: .venv/requirements
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) onnxruntime==1.23.2 numpy==1.26.4
	touch $@

test: lint build/oldest-runtime/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not alone' $(ARGS)
	$(if $(ARGS),,$(BIN)/pytest -m alone)

build/peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv $(@D)
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(@D)/bin/pip install --quiet --no-cache-dir -r $<
	touch $@

build/llama-tools/installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge 'llama.cpp=9222=cpu*'
	touch $@

bench: setup build/peers/installed build/llama-tools/installed
	$(BIN)/python -m benchmarks $(ARGS)
