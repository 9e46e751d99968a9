#include <cstdlib>
#include <cstring>

#if defined(EDGELLM_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "cpu/kernels.h"

namespace edgellm::cpu {

const Kernels& select_kernels() {
  const char* choice = std::getenv("EDGELLM_KERNELS");
  if (choice && std::strcmp(choice, "portable") == 0) return kPortable;
#ifdef EDGELLM_AVX2
  // Every CPU with these two also has F16C, which older Clang cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return kAvx2;
#elif defined(EDGELLM_NEON) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return kNeon;
#elif defined(EDGELLM_NEON) && defined(__APPLE__)
  return kNeon;
#endif
  return kPortable;
}

}  // namespace edgellm::cpu
