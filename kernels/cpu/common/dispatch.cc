// Which instruction sets this CPU runs, and the choice among them.
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#if defined(EDGELLM_AVX2)
#include <cpuid.h>
#elif defined(EDGELLM_NEON) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(EDGELLM_NEON) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include "cpu/common/kernels.h"

namespace edgellm::cpu {
namespace {

struct KernelSet {
  std::string name;
  const Kernels* kernels;
};

#if defined(EDGELLM_EMULATED)
#define EDGELLM_HAS(feature) true
[[maybe_unused]] bool has_avx_vnni() { return true; }
#elif defined(EDGELLM_AVX2)
#define EDGELLM_HAS(feature) __builtin_cpu_supports(feature)
// Clang can ask for this by name only from version 18.
[[maybe_unused]] bool has_avx_vnni() {
  unsigned a = 0, b = 0, c = 0, d = 0;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}
#elif defined(EDGELLM_NEON) && defined(__linux__)
bool has_dot_products() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
// HWCAP2_I8MM, which older C libraries lack.
[[maybe_unused]] bool has_i8mm() { return getauxval(AT_HWCAP2) >> 13 & 1; }
#elif defined(EDGELLM_NEON) && defined(__APPLE__)
bool has_dot_products() { return true; }
[[maybe_unused]] bool has_i8mm() {
  int found = 0;
  size_t size = sizeof found;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &found, &size, nullptr, 0) == 0 && found;
}
#elif defined(EDGELLM_NEON)
bool has_dot_products() { return false; }
[[maybe_unused]] bool has_i8mm() { return false; }
#endif

// The best first.
std::vector<KernelSet> find_sets() {
  std::vector<KernelSet> sets;
#ifdef EDGELLM_AVX2
  // Every CPU with these two also has F16C, which older Clang cannot ask about.
  if (EDGELLM_HAS("avx2") && EDGELLM_HAS("fma")) {
#ifdef EDGELLM_AVX512
    if (EDGELLM_HAS("avx512vnni") && EDGELLM_HAS("avx512bw") && EDGELLM_HAS("avx512dq") &&
        EDGELLM_HAS("avx512vl")) {
      sets.push_back({"avx512", &kAvx512});
    }
#endif
#ifdef EDGELLM_AVXVNNI
    if (has_avx_vnni()) sets.push_back({"avxvnni", &kAvxVnni});
#endif
    sets.push_back({"avx2", &kAvx2});
  }
#endif
#ifdef EDGELLM_I8MM
  if (has_dot_products() && has_i8mm()) sets.push_back({"i8mm", &kI8mm});
#endif
#ifdef EDGELLM_NEON
  if (has_dot_products()) sets.push_back({"neon", &kNeon});
#endif
  sets.push_back({"portable", &kPortable});
  return sets;
}

const std::vector<KernelSet>& sets() {
  static const std::vector<KernelSet> found = find_sets();
  return found;
}

}  // namespace

const Kernels& select_kernels() {
  const char* variable = std::getenv("EDGELLM_KERNELS");
  const std::string choice = variable ? variable : "";
  for (const KernelSet& set : sets()) {
    if (choice == set.name || choice.empty() || choice == "1") return *set.kernels;
  }
  throw std::invalid_argument("EDGELLM_KERNELS names no kernels that this CPU can run");
}

#pragma GCC visibility push(default)
extern "C" {

// The names of the sets that this CPU runs, the best first, and then null.
const char* edgellm_kernel_set(size_t index) {
  return index < sets().size() ? sets()[index].name.c_str() : nullptr;
}

// Keeps one core's multipliers busy with that set, and returns the multiply-adds done.
int64_t edgellm_multiply_at_peak(size_t index, int64_t rounds) {
  return index < sets().size() ? sets()[index].kernels->multiply_at_peak(rounds) : 0;
}
}
#pragma GCC visibility pop

}  // namespace edgellm::cpu
