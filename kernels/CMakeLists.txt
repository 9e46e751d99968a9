cmake_minimum_required(VERSION 3.20)
project(edgellm_kernels LANGUAGES NONE)

option(EDGELLM_WERROR "Treat warnings as errors" OFF)
option(EDGELLM_CUDA "Build the CUDA kernels where nvcc is found" ON)
option(EDGELLM_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
# The kernels use the vector extensions of these two compilers.
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(WARNING "No GCC or Clang: installing without kernels. Bundles will run, more slowly.")
  return()
endif()

function(add_op_library name)
  add_library(${name} MODULE ort/node.cc ort/register.cc ops/operands.cc ops/signatures.cc ${ARGN})
  set_target_properties(${name} PROPERTIES
    CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CUDA_STANDARD 17 CXX_VISIBILITY_PRESET hidden
    CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON SUFFIX ".so")
  target_include_directories(${name} PRIVATE .)
  # Results must not depend on where the compiler would fuse a multiplication and an addition.
  set(flags -Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno)
  if(EDGELLM_WERROR)
    list(APPEND flags -Werror)
    target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>)
  endif()
  if(EDGELLM_SANITIZE)
    list(APPEND flags -g1 -O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_link_options(${name} PRIVATE -fsanitize=address,undefined)
  endif()
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
  install(TARGETS ${name} LIBRARY DESTINATION edgellm)
endfunction()

add_op_library(edgellm_kernels
  ops/attending.cc ops/attention.cc ops/embedding.cc ops/experts.cc ops/linear.cc ops/products.cc
  ops/provider.cc ops/recurrent.cc ops/rms_norm.cc ops/router.cc ops/sparse_attention.cc
  ops/stand_ins.cc ops/store_kv.cc cpu/dispatch.cc cpu/portable.cc os/truncation.cc)

# A set is left out where the compiler lacks its flags, or the assembler its newest instruction.
include(CheckCXXSourceCompiles)
function(add_kernel_set folder name instruction)
  string(TOUPPER EDGELLM_${name} macro)
  list(JOIN ARGN " " CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("int main() { asm volatile(\"${instruction}\" ::); }" ${macro}_COMPILES)
  if(${macro}_COMPILES)
    target_sources(edgellm_kernels PRIVATE cpu/${folder}/${name}.cc)
    target_compile_definitions(edgellm_kernels PRIVATE ${macro})
    set_source_files_properties(cpu/${folder}/${name}.cc PROPERTIES COMPILE_OPTIONS "${ARGN}")
  endif()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_kernel_set(x86 avx2 nop ${avx2})
  add_kernel_set(x86 avxvnni "%{vex%} vpdpbusd %%ymm0, %%ymm0, %%ymm0" ${avx2} -mavxvnni)
  add_kernel_set(x86 avx512 "vpdpbusd %%zmm0, %%zmm0, %%zmm0"
    ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernel_set(arm neon "sdot v0.4s, v0.16b, v0.16b" -march=armv8.2-a+dotprod)
  add_kernel_set(arm i8mm "smmla v0.4s, v0.16b, v0.16b" -march=armv8.2-a+dotprod+i8mm)
endif()

if(NOT EDGELLM_CUDA)
  return()
endif()
# JetPack leaves nvcc off the path.
list(APPEND CMAKE_PROGRAM_PATH /usr/local/cuda/bin)
find_program(EDGELLM_NVCC NAMES $ENV{CUDACXX} nvcc)
if(NOT EDGELLM_NVCC)
  return()
endif()
set(ENV{CUDACXX} ${EDGELLM_NVCC})
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(WARNING "${EDGELLM_NVCC} cannot compile here: installing without the CUDA kernels.")
  return()
endif()

# Those of our GPUs that this nvcc knows, and code that the driver can compile for any other.
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
set(CMAKE_CUDA_ARCHITECTURES 75-virtual)
foreach(architecture 87 89 90 110 120)
  if(known MATCHES "sm_${architecture}\n")
    list(APPEND CMAKE_CUDA_ARCHITECTURES ${architecture}-real)
  endif()
endforeach()
enable_language(CUDA)
add_op_library(edgellm_cuda cuda/provider.cc cuda/experts.cu cuda/recurrent.cu)
# Its own copy of the CUDA runtime must not stand in for ONNX Runtime's, which may be another.
target_link_options(edgellm_cuda PRIVATE LINKER:--exclude-libs,ALL)
