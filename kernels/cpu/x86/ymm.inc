// The primitives on 256-bit vectors that AVX2 and AVX-VNNI share.

constexpr int kLanes = 8, kRegisters = 16;
using Vec = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Vec splat(float x) { return _mm256_set1_ps(x); }
inline Vec vmax(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec fused(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Ints nearest(Vec x) { return (Ints)_mm256_cvtps_epi32(x); }

inline Vec load(const Half* x) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(x)));
}

inline Vec load(const int8_t* x) {
  const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(x));
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
}

inline void store(Half* y, Vec v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(y), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

inline __m256i packed_words(const Ints* v) {
  return _mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]);
}

inline __m256i narrow_to_bytes(const Ints* v) {
  const __m256i bytes = _mm256_packs_epi16(packed_words(v), packed_words(v + 2));
  return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

inline void narrow_to_words(const Ints* v, int16_t* out) {
  for (int i = 0; i < 2; ++i) {
    const __m256i words = _mm256_permute4x64_epi64(packed_words(v + 2 * i), 0xd8);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out) + i,
                        _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(words, 0xd8), 0xd8));
  }
}

// At this width, converting keys and values to integers would slow decode.
constexpr bool kPairedAttention = false;
constexpr int64_t kPanelBytes = 20 * 1024;

#include "cpu/common/vectors.inc"
#include "cpu/x86/dot.inc"
