// The AVX-512 intrinsics and VNNI instructions that the kernels use, lane by lane, for a CPU with only AVX2.
#pragma once

#include_next <immintrin.h>

#include <cmath>
#include <cstdint>
#include <cstring>

namespace emulated {

template <class Lane, class Vector>
inline Lane lane_of(const Vector& v, int index) {
  Lane lane;
  std::memcpy(&lane, reinterpret_cast<const char*>(&v) + index * sizeof lane, sizeof lane);
  return lane;
}

template <class Vector, class Lane, class Body>
inline Vector each_lane(Body body) {
  Lane lanes[sizeof(Vector) / sizeof(Lane)];
  for (int i = 0; i < int(sizeof lanes / sizeof(Lane)); ++i) lanes[i] = body(i);
  return lane_of<Vector>(lanes, 0);
}

template <class A, class B, class Vector>
[[gnu::noinline]] Vector add_products(Vector sums, Vector a, Vector b) {
  constexpr int kTerms = 4 / sizeof(A);
  return each_lane<Vector, uint32_t>([&](int i) {
    uint32_t sum = lane_of<uint32_t>(sums, i);
    for (int at = i * kTerms; at < (i + 1) * kTerms; ++at) {
      sum += lane_of<A>(a, at) * lane_of<B>(b, at);
    }
    return sum;
  });
}

template <class Vector, class To, class From, class Source>
[[gnu::noinline]] Vector converted(Source v) {
  return each_lane<Vector, To>([&](int i) { return static_cast<To>(lane_of<From>(v, i)); });
}

// Applies an AVX2 operation to each half of its operands.
template <class Result, class Half, class Body, class... Operands>
[[gnu::noinline]] Result by_halves(Body body, Operands... operands) {
  const decltype(body(lane_of<Half>(operands, 0)...)) halves[]{body(lane_of<Half>(operands, 0)...),
                                                               body(lane_of<Half>(operands, 1)...)};
  return lane_of<Result>(halves, 0);
}

}  // namespace emulated

#define EMULATED_HALVES(Result, Half, call, ...) \
  emulated::by_halves<Result, Half>([](auto... half) { return call; }, __VA_ARGS__)

#undef _mm512_cvtps_ph
#define _mm512_cvtepi8_epi32 emulated::converted<__m512i, int32_t, int8_t>
#define _mm512_cvtepi32_epi8 emulated::converted<__m128i, int8_t, int32_t>
#define _mm512_cvtepi32_epi16 emulated::converted<__m256i, int16_t, int32_t>
#define _mm512_cvtepi32_ps emulated::converted<__m512, float, int32_t>
#define _mm512_set1_ps(x) emulated::each_lane<__m512, float>([&](int) { return x; })
#define _mm512_max_ps(...) EMULATED_HALVES(__m512, __m256, _mm256_max_ps(half...), __VA_ARGS__)
#define _mm512_fmadd_ps(...) EMULATED_HALVES(__m512, __m256, _mm256_fmadd_ps(half...), __VA_ARGS__)
#define _mm512_cvtps_epi32(x) EMULATED_HALVES(__m512i, __m256, _mm256_cvtps_epi32(half...), x)
#define _mm512_cvtph_ps(x) EMULATED_HALVES(__m512, __m128i, _mm256_cvtph_ps(half...), x)
#define _mm512_cvtps_ph(x, mode) \
  emulated::by_halves<__m256i, __m256>([](__m256 half) { return _mm256_cvtps_ph(half, mode); }, x)
