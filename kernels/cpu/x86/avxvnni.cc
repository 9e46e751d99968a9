// Kernels for x86 with VNNI on 256-bit vectors, as in Intel's laptops since Alder Lake.
#include <immintrin.h>

#include "cpu/kernels.h"

namespace edgellm::cpu {
namespace {

#include "cpu/x86/ymm.inc"

constexpr int kMatmulVecs = 2, kMatmulTokens = 6, kFewTokens = 12;

#define EDGELLM_ENCODING "%{vex%} "  // or the assembler would take AVX-512's
#include "cpu/x86/vnni.inc"
#include "cpu/blocks.inc"
using ManyTokens = ByToken;
#include "cpu/table.inc"

}  // namespace

const Kernels kAvxVnni = kTable;

}  // namespace edgellm::cpu
