# Builds the kernels that the tests cannot load as they are, into build/foreign. Run it from the
# repository's root. The default goal leaves out Arm and x86 where this machine cannot build them.
CMAKE ?= cmake
ARM_CXX := aarch64-linux-gnu-g++
OUT := build/foreign
HERE := tests/kernels
SOURCES := $(shell find kernels $(HERE) -type f ! -name '*.py' ! -name '*.pyc')
SHARED := $(wildcard kernels/ort/*.cc kernels/ops/*.cc)
LIBRARY := -std=c++17 -O1 -shared -fPIC -fvisibility=hidden -Wno-attributes -Ikernels
CONFIGURE = $(CMAKE) -S kernels -B $(@D) -DEDGELLM_CUDA=OFF -DEDGELLM_WERROR=ON $(OPTIONS)

.PHONY: all sanitized
all: $(OUT)/runner $(OUT)/emulated_cuda.so
all: $(if $(filter x86_64,$(shell uname -m)),$(OUT)/emulated_x86.so)
all: $(if $(shell command -v $(ARM_CXX)),$(OUT)/arm-runner $(OUT)/arm/libedgellm_kernels.so)
sanitized: $(OUT)/sanitized/libedgellm_kernels.so

$(OUT):
	mkdir -p $@

$(OUT)/runner: COMPILER := c++
$(OUT)/arm-runner: COMPILER := $(ARM_CXX)
$(OUT)/gpu-runner: COMPILER := nvcc -DON_GPU
$(OUT)/runner $(OUT)/arm-runner $(OUT)/gpu-runner: $(HERE)/node_runner.cc kernels/ort/abi.h | $(OUT)
	$(COMPILER) -std=c++17 -Ikernels $< -ldl -o $@

$(OUT)/emulated_cuda.so: $(SOURCES) | $(OUT)
	c++ $(LIBRARY) -I$(HERE)/emulated_cuda -xc++ $(SHARED) $(wildcard kernels/cuda/*.c[cu]) -o $@

$(OUT)/emulated_x86.so: $(SOURCES) | $(OUT)
	c++ $(LIBRARY) -I$(HERE)/emulated_x86 $(addprefix -DEDGELLM_,EMULATED AVX2 AVXVNNI AVX512) \
		-mavx2 -mfma -mf16c -ffp-contract=off -Wno-psabi $(SHARED) \
		$(wildcard kernels/cpu/*.cc kernels/cpu/common/*.cc kernels/cpu/x86/*.cc) -o $@

$(OUT)/arm/libedgellm_kernels.so: OPTIONS := -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
	-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=$(ARM_CXX)
$(OUT)/sanitized/libedgellm_kernels.so: OPTIONS := -DEDGELLM_SANITIZE=ON
# CMake refuses a cache that was made before the checkout moved.
$(OUT)/%/libedgellm_kernels.so: $(SOURCES)
	$(CONFIGURE) || $(CONFIGURE) --fresh
	+$(CMAKE) --build $(@D)
	touch $@
