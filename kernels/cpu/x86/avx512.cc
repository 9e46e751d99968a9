// Kernels for x86 with AVX-512 F, BW, DQ, VL and VNNI: Zen 4, Ice Lake and later.

// GCC 12's own header warns, wherever an intrinsic leaves some lanes undefined.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/common/kernels.h"

namespace edgellm::cpu {
namespace {

constexpr int kLanes = 16, kRegisters = 32;
using Vec = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline Vec splat(float x) { return _mm512_set1_ps(x); }
inline Vec vmax(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline Vec fused(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Ints nearest(Vec x) { return (Ints)_mm512_cvtps_epi32(x); }

inline Vec load(const Half* x) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(x)));
}

inline Vec load(const int8_t* x) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(x));
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes));
}

inline void store(Half* y, Vec v) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(y), _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

inline __m256i narrow_to_bytes(const Ints* v) {
  return _mm256_set_m128i(_mm512_cvtepi32_epi8((__m512i)v[1]), _mm512_cvtepi32_epi8((__m512i)v[0]));
}

inline void narrow_to_words(const Ints* v, int16_t* out) {
  for (int i = 0; i < 2; ++i) {
    const __m256i words = _mm512_cvtepi32_epi16((__m512i)v[i]);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out) + i,
                        _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(words, 0xd8), 0xd8));
  }
}

constexpr bool kPairedAttention = true;
constexpr int kMatmulVecs = 2, kMatmulTokens = 6, kFewTokens = 24;
constexpr int64_t kPanelBytes = 24 * 1024;

#include "cpu/common/vectors.inc"
#include "cpu/x86/dot.inc"
#define EDGELLM_VNNI(name, sums, a, b) asm(name " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#include "cpu/x86/vnni.inc"
#include "cpu/common/blocks.inc"
using ManyTokens = ByToken;
#include "cpu/common/table.inc"

}  // namespace

const Kernels kAvx512 = kTable;

}  // namespace edgellm::cpu
