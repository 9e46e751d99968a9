// Kernels for x86 with VNNI on 256-bit vectors, as in Intel's laptops since Alder Lake.
#include <immintrin.h>

#include "cpu/common/kernels.h"

namespace edgellm::cpu {
namespace {

#include "cpu/x86/ymm.inc"

constexpr int kMatmulVecs = 2, kMatmulTokens = 6, kFewTokens = 12;

// In the older encoding, and so on the first 16 registers: the assembler would take AVX-512's.
#define EDGELLM_VNNI(name, sums, a, b) \
  asm("%{vex%} " name " %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b))
#include "cpu/x86/vnni.inc"
#include "cpu/common/blocks.inc"
using ManyTokens = ByToken;
#include "cpu/common/table.inc"

}  // namespace

const Kernels kAvxVnni = kTable;

}  // namespace edgellm::cpu
