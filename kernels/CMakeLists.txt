cmake_minimum_required(VERSION 3.20)
project(edgellm_kernels LANGUAGES NONE)

option(EDGELLM_WERROR "Treat warnings as errors" OFF)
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

add_library(edgellm_kernels MODULE
  ort/node.cc
  ops/attention.cc ops/embedding.cc ops/experts.cc ops/linear.cc ops/operands.cc
  ops/products.cc ops/recurrent.cc ops/register.cc ops/rms_norm.cc ops/store_kv.cc
  cpu/dispatch.cc cpu/portable.cc)
set_target_properties(edgellm_kernels PROPERTIES
  CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON SUFFIX ".so")
target_include_directories(edgellm_kernels PRIVATE .)
target_compile_options(edgellm_kernels PRIVATE
  -Wall -Wextra -Wshadow -ffp-contract=fast -fno-math-errno $<$<BOOL:${EDGELLM_WERROR}>:-Werror>)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(edgellm_kernels PRIVATE cpu/avx2.cc)
  target_compile_definitions(edgellm_kernels PRIVATE EDGELLM_AVX2)
  set_source_files_properties(cpu/avx2.cc PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
endif()

if(EDGELLM_SANITIZE)
  target_compile_options(edgellm_kernels PRIVATE
    -g -O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(edgellm_kernels PRIVATE -fsanitize=address,undefined)
endif()

install(TARGETS edgellm_kernels LIBRARY DESTINATION edgellm)
