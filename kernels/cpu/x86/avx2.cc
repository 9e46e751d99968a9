// Kernels for x86 with AVX2, FMA and F16C.
#include <immintrin.h>

#include "cpu/common/kernels.h"

namespace edgellm::cpu {
namespace {

#include "cpu/x86/ymm.inc"

constexpr int kMatmulVecs = 2, kMatmulTokens = 4, kFewTokens = 12;

inline Ints add_pairs(Ints sums, Ints a, Ints b) {
  sums = (Ints)_mm256_add_epi32((__m256i)sums, _mm256_madd_epi16((__m256i)a, (__m256i)b));
  conceal(sums);
  return sums;
}

inline __m256i byte_products(Ints w, Ints x) {
  return _mm256_maddubs_epi16((__m256i)w, (__m256i)x);
}

// 16 products of a centred 4- or 5-bit weight fit 16 bits, so a block is widened only once.
template <int Bits, class Block>
struct Dot : UnsignedDot<Bits, Block> {
  static constexpr float kLimit = 127;

  // Each half of a lane has an offset of its own.
  [[gnu::always_inline]] static void pack(const Ints* rounded, Block& block) {
    UnsignedDot<Bits, Block>::pack(rounded, block);
    const Ints mid = (Ints)_mm256_set1_epi8(1 << (Bits - 1));
    const Ints totals = reduce((Ints)byte_products(mid, load_as<Ints>(block.values)), add_halves);
    block.offset = ((Ints)_mm256_sub_epi16(__m256i{}, (__m256i)totals))[0];
  }
  static Ints add_halves(Ints a, Ints b) { return (Ints)_mm256_add_epi16((__m256i)a, (__m256i)b); }
  static Ints add(Ints sums, Ints w, Ints x, int) {
    sums = add_halves(sums, (Ints)byte_products(w, x));
    conceal(sums);
    return sums;
  }
  static Vec finish(Ints sums) {
    return _mm256_cvtepi32_ps(_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)));
  }
};

// Within +-64, two products with 8-bit weights cannot overflow.
template <>
struct Dot<8, Int8Block> : UnsignedDot<8, Int8Block> {
  static constexpr float kLimit = 64;
  static Ints add(Ints sums, Ints w, Ints x, int) {
    return add_pairs(sums, (Ints)byte_products(w, x), (Ints)_mm256_set1_epi16(1));
  }
};

template <>
struct Dot<8, Int16Block> : UnsignedDot<8, Int16Block> {
  static constexpr float kLimit = 32767;
  static Ints add(Ints sums, Ints w, Ints x, int) { return add_pairs(sums, w, x); }
};

#include "cpu/common/blocks.inc"
using ManyTokens = ByToken;
#include "cpu/common/table.inc"

}  // namespace

const Kernels kAvx2 = kTable;

}  // namespace edgellm::cpu
