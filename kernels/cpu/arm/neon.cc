// Kernels for 64-bit Arm with the dot-product instructions: Jetson Orin, Raspberry Pi 5 and later.
#include <arm_neon.h>

#include "cpu/common/kernels.h"

namespace edgellm::cpu {
namespace {

#include "cpu/arm/dotprod.inc"
using ManyTokens = ByToken;
#include "cpu/common/table.inc"

}  // namespace

const Kernels kNeon = kTable;

}  // namespace edgellm::cpu
