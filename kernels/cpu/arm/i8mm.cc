// Kernels for 64-bit Arm with the 8-bit matrix instructions: Jetson Thor, Apple's M2 and later, and
// Snapdragon X. They give the same bits as the NEON kernels.
#include <arm_neon.h>

#include "cpu/common/kernels.h"

namespace edgellm::cpu {
namespace {

#include "cpu/arm/dotprod.inc"

inline Ints low_halves(Ints a, Ints b) { return (Ints)vzip1q_s64((int64x2_t)a, (int64x2_t)b); }
inline Ints high_halves(Ints a, Ints b) { return (Ints)vzip2q_s64((int64x2_t)a, (int64x2_t)b); }

// One instruction multiplies eight inputs of two tokens with two rows.
struct ManyTokens {
  static constexpr int kTokensAtOnce = 2;

  static Ints at_peak(Ints sums, Ints w, int8x16_t x) { return vmmlaq_s32(sums, x, (int8x16_t)w); }

  // From four bytes of four rows, twice, to eight bytes of rows 0 and 1, and of rows 2 and 3.
  static void arrange(Ints& even, Ints& odd) {
    const Ints first = vzip1q_s32(even, odd);
    odd = vzip2q_s32(even, odd);
    even = first;
  }

  template <int Bits, int Tokens, int Vecs, class Block, class Weights>
  [[gnu::always_inline]] static void sum_block(Weights weights, const Block* x, int64_t stride,
                                               Ints (*sums)[Vecs]) {
    using Op = Dot<Bits, Block>;
    constexpr int kCouples = (Tokens + 1) / 2;  // a token that is left over stands beside itself
    Ints squares[kCouples][Vecs][2] = {};
#pragma GCC unroll 16
    for (int step = 0; step < Op::kSteps; ++step) {
      Ints inputs[kCouples];
#pragma GCC unroll 4
      for (int c = 0; c < kCouples; ++c) {
        const Ints a = (Ints)Op::inputs(x[2 * c * stride], step);
        const Ints b = (Ints)Op::inputs(x[lesser(2 * c + 1, Tokens - 1) * stride], step);
        inputs[c] = step % 4 < 2 ? low_halves(a, b) : high_halves(a, b);
      }
#pragma GCC unroll 16
      for (int n = 0; n < Vecs * kCouples; ++n) {
        const int v = n / kCouples, c = n % kCouples;
        Ints& square = squares[c][v][step % 2];
        square = vmmlaq_s32(Op::before(step / 2 * 2, square), (int8x16_t)inputs[c],
                            (int8x16_t)weights(step, v));
      }
    }
#pragma GCC unroll 16
    for (int n = 0; n < Tokens * Vecs; ++n) {
      const int t = n / Vecs, v = n % Vecs;
      const Ints* square = squares[t / 2][v];
      sums[t][v] =
          (t % 2 ? high_halves : low_halves)(square[0], square[1]) + Op::start(x[t * stride]);
    }
  }
};

#include "cpu/common/table.inc"

}  // namespace

const Kernels kI8mm = kTable;

}  // namespace edgellm::cpu
