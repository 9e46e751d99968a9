// Kernels for x86 with AVX2, FMA and F16C.
#include <immintrin.h>

#include "cpu/kernels.h"

namespace edgellm::cpu {
namespace {

constexpr int kLanes = 8;
using Vec = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline Vec splat(float x) { return _mm256_set1_ps(x); }
inline Vec vmax(Vec a, Vec b) { return _mm256_max_ps(a, b); }

inline Vec sum_each(const Vec* v) {
  const Vec low = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
  const Vec high = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
  return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}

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

#include "cpu/floats.inc"

// Decode reads each weight once, so it waits on memory unless it asks this far ahead.
constexpr uintptr_t kPrefetchBytes = 1024;

inline __m256i load_bytes(const void* x) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(x));
}
inline void store_bytes(void* y, __m256i v) { _mm256_storeu_si256(static_cast<__m256i*>(y), v); }

inline __m256i broadcast_four_bytes(const void* x) {
  float bytes;
  __builtin_memcpy(&bytes, x, sizeof bytes);
  return _mm256_castps_si256(_mm256_set1_ps(bytes));
}

// Rounds a block to integers within +-limit, and returns their scale.
inline float round_to(const float* x, float limit, __m256i* rounded) {
  // Comparing bits lets NaN win, so that it reaches the output.
  __m256i largest = _mm256_setzero_si256();
  for (int i = 0; i < 4; ++i) {
    largest = _mm256_max_epi32(largest, (__m256i)((Ints)load(x + i * kLanes) & INT32_MAX));
  }
  largest = _mm256_max_epi32(largest, _mm256_permute2x128_si256(largest, largest, 1));
  largest = _mm256_max_epi32(largest, _mm256_shuffle_epi32(largest, 0x4e));
  largest = _mm256_max_epi32(largest, _mm256_shuffle_epi32(largest, 0xb1));
  const float peak = ((Vec)largest)[0], inverse = peak > 1e-30f ? limit / peak : 0;
  for (int i = 0; i < 4; ++i) rounded[i] = _mm256_cvtps_epi32(load(x + i * kLanes) * inverse);
  return peak / limit;
}

// The sum of the even lanes in lane 0, and of the odd ones in lane 1.
inline __m128i sum_alternate(__m256i v) {
  const __m128i half = _mm_add_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
  return _mm_add_epi32(half, _mm_shuffle_epi32(half, 0x4e));
}

inline __m256i to_bytes(const __m256i* v) {
  const __m256i bytes =
      _mm256_packs_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
  return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

inline void round_block(const float* x, Int7Block& block) {
  __m256i v[4];
  block.scale = round_to(x, 64, v);
  store_bytes(block.values, to_bytes(v));
  const __m128i halves =
      sum_alternate(_mm256_add_epi32(_mm256_add_epi32(v[0], v[1]), _mm256_add_epi32(v[2], v[3])));
  block.zero_point =
      static_cast<int32_t>(0u - 128u * _mm_cvtsi128_si32(_mm_hadd_epi32(halves, halves)));
}

// A weight byte holds an even and an odd input, so each eight are stored as 0 2 4 6 1 3 5 7.
inline void round_block(const float* x, Int8Block& block) {
  __m256i v[4];
  block.scale = round_to(x, 127, v);
  const __m256i order = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15));
  const __m256i bytes = _mm256_shuffle_epi8(to_bytes(v), order);
  store_bytes(block.values, bytes);

  const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(8), bytes);
  __m128i sums = _mm_add_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
  sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0x4e));
  sums = _mm_add_epi16(sums, _mm_shuffle_epi32(sums, 0xb1));
  const int32_t negated = _mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), sums));
  __builtin_memcpy(block.zero_point, &negated, sizeof negated);
}

// Each four are stored as 0 2 1 3.
inline void round_block(const float* x, Int16Block& block) {
  __m256i v[4], sums = _mm256_setzero_si256();
  block.scale = round_to(x, 32767, v);
  for (int i = 0; i < 2; ++i) {
    const __m256i words =
        _mm256_permute4x64_epi64(_mm256_packs_epi32(v[2 * i], v[2 * i + 1]), 0xd8);
    store_bytes(block.values + 16 * i,
                _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(words, 0xd8), 0xd8));
    sums = _mm256_add_epi32(sums, _mm256_madd_epi16(words, _mm256_set1_epi16(-128)));
  }
  const __m128i halves = sum_alternate(sums);
  block.zero_point = _mm_cvtsi128_si32(_mm_hadd_epi32(halves, halves));
}

// How weights multiply with each kind of activations. 32 bytes of a tile hold four bytes of each
// of eight rows, and split into two vectors; each meets four bytes of activations, broadcast.
template <class Block>
struct Arithmetic;

template <>
struct Arithmetic<Int8Block> {
  static constexpr int kGroups = 4;
  static __m256i low(__m256i w) { return _mm256_and_si256(w, _mm256_set1_epi8(15)); }
  static __m256i high(__m256i w) { return low(_mm256_srli_epi16(w, 4)); }
  // 16 products of a centred 4- or 5-bit weight fit 16 bits, so a block is widened only once.
  static __m256i add_products(__m256i sums, __m256i w, __m256i x) {
    return _mm256_add_epi16(sums, _mm256_maddubs_epi16(w, x));
  }
  static __m256i widen(__m256i sums) { return _mm256_madd_epi16(sums, _mm256_set1_epi16(1)); }
};

template <>
struct Arithmetic<Int16Block> {
  static constexpr int kGroups = 8;
  static __m256i low(__m256i w) { return _mm256_and_si256(w, _mm256_set1_epi16(255)); }
  static __m256i high(__m256i w) { return _mm256_srli_epi16(w, 8); }
  static __m256i add_products(__m256i sums, __m256i w, __m256i x) {
    return _mm256_add_epi32(sums, _mm256_madd_epi16(w, x));
  }
  static __m256i widen(__m256i sums) { return sums; }
};

// These need no splitting: each 32 bytes of a tile are one vector.
template <>
struct Arithmetic<Int7Block> : Arithmetic<Int16Block> {
  static constexpr int kGroups = 4;
  static __m256i add_products(__m256i sums, __m256i w, __m256i x) {
    return _mm256_add_epi32(sums,
                            _mm256_madd_epi16(_mm256_maddubs_epi16(w, x), _mm256_set1_epi16(1)));
  }
};

template <class Block>
constexpr bool kWhole = false;
template <>
constexpr bool kWhole<Int7Block> = true;

// For each bit of a nibble, 16 where it is set.
struct TopBits {
  alignas(32) uint8_t of[4][32] = {};
  constexpr TopBits() {
    for (int i = 0; i < 4 * 32; ++i) of[i / 32][i % 32] = (i % 16 >> i / 32 & 1) * 16;
  }
} constexpr kTopBits;

// One of the vectors that a block splits into. A 5-bit block ends with a group of top bits, in
// which bit `step` of each byte belongs to this vector's code in that place.
template <int Bits, class Block>
[[gnu::always_inline]] inline __m256i split_codes(const uint8_t* codes, int step, int half) {
  if (kWhole<Block>) return load_bytes(codes + step * 64 + half * 32);
  const __m256i bytes = load_bytes(codes + step / 2 * 64 + half * 32);
  const __m256i w = step % 2 ? Arithmetic<Block>::high(bytes) : Arithmetic<Block>::low(bytes);
  if (Bits != 5) return w;
  // A lookup by nibble moves the bit and masks it at once.
  const __m256i tops = load_bytes(codes + 4 * 64 + half * 32);
  const __m256i nibbles = step < 4 ? Arithmetic<Block>::low(tops) : Arithmetic<Block>::high(tops);
  return _mm256_or_si256(w, _mm256_shuffle_epi8(load_bytes(kTopBits.of[step % 4]), nibbles));
}

// Without this the compiler regroups a block's sums into a tree, and spills them.
inline void pin_to_register(__m256i& v) { asm("" : "+x"(v)); }

// Adds one block of a tile to the totals of tokens that lie `stride` apart. `Split` says that
// `codes` already holds the low and high vectors apart.
template <int Bits, int Tokens, bool Split, class Block>
[[gnu::always_inline]] inline void add_block(const uint8_t* codes, const Half* scales,
                                             const Block* x, int64_t stride, Vec (*totals)[2]) {
  using Weights = Arithmetic<Block>;
  __m256i sums[Tokens][2];
  for (int t = 0; t < Tokens; ++t) {
    sums[t][0] = sums[t][1] = broadcast_four_bytes(&x[t * stride].zero_point);
  }
  // Several tokens read one run of tiles, where one token reads kStreams.
  constexpr int kAhead = Tokens == 1 ? kPrefetchBytes : kStreams * kPrefetchBytes;
  if (!Split) prefetch(scales, kAhead / 4);
  if (!Split && Bits == 5) prefetch(codes + 4 * 64, kAhead);
#pragma GCC unroll 16
  for (int step = 0; step < 2 * Weights::kGroups; ++step) {
    __m256i w[2];
    if (!Split && kWhole<Block>) prefetch(codes + step * 64, kAhead);
    if (!Split && !kWhole<Block> && step % 2 == 0) prefetch(codes + step * 32, kAhead);
    for (int half = 0; half < 2; ++half) {
      w[half] = Split ? load_bytes(codes + step * 64 + half * 32)
                      : split_codes<Bits, Block>(codes, step, half);
    }
    for (int t = 0; t < Tokens; ++t) {
      const __m256i input =
          broadcast_four_bytes(reinterpret_cast<const char*>(x[t * stride].values) + step * 4);
      for (int half = 0; half < 2; ++half) {
        sums[t][half] = Weights::add_products(sums[t][half], w[half], input);
        pin_to_register(sums[t][half]);
      }
    }
  }
  const Vec scale[2] = {load(scales), load(scales + kLanes)};
  for (int t = 0; t < Tokens; ++t) {
    for (int half = 0; half < 2; ++half) {
      totals[t][half] +=
          _mm256_cvtepi32_ps(Weights::widen(sums[t][half])) * (scale[half] * x[t * stride].scale);
    }
  }
}

template <int Bits, int Tokens, bool Split, class Block>
inline void multiply_tokens(Tile tile, const Block* x, float* out) {
  constexpr int64_t kBytes = Split ? Arithmetic<Block>::kGroups * 128 : Bits * 64;
  Vec totals[Tokens][2] = {};
  for (int64_t block = 0; block < tile.blocks; ++block) {
    add_block<Bits, Tokens, Split>(tile.codes + block * kBytes, tile.scales + block * kTileRows,
                                   x + block, tile.blocks, totals);
  }
  for (int t = 0; t < Tokens; ++t) {
    for (int half = 0; half < 2; ++half)
      store(out + t * kTileRows + half * kLanes, totals[t][half]);
  }
}

template <int Bits, class Block>
void multiply_tile(Tile tile, const Block* x, int64_t tokens, float* out, float* scratch) {
  using Weights = Arithmetic<Block>;
  if (tokens <= 8) {
    return in_groups<4>(tokens, [&](auto count, int64_t t) {
      multiply_tokens<Bits, count.value, false>(tile, x + t * tile.blocks, out + t * kTileRows);
    });
  }
  // Many tokens share the work of splitting the tile.
  uint8_t* split = reinterpret_cast<uint8_t*>(scratch);
  for (int64_t block = 0; !kWhole<Block> && block < tile.blocks; ++block) {
    const uint8_t* codes = tile.codes + block * Bits * 64;
    for (int line = 0; line < Bits; ++line) prefetch(codes + line * 64, kStreams * kPrefetchBytes);
#pragma GCC unroll 16
    for (int step = 0; step < 2 * Weights::kGroups; ++step) {
      for (int half = 0; half < 2; ++half) {
        store_bytes(split + block * Weights::kGroups * 128 + step * 64 + half * 32,
                    split_codes<Bits, Block>(codes, step, half));
      }
    }
  }
  if (!kWhole<Block>) tile.codes = split;
  in_groups<kWhole<Block> ? 5 : 4>(tokens, [&](auto count, int64_t t) {
    multiply_tokens<Bits, count.value, true>(tile, x + t * tile.blocks, out + t * kTileRows);
  });
}

template <int Bits, class Block>
void multiply_tiles(const Tile* tiles, const Block* x, float (*out)[kTileRows]) {
  constexpr int64_t kBytes = Bits * 64;
  Vec totals[kStreams][2] = {};
  for (int64_t block = 0; block < tiles->blocks; ++block) {
    for (int stream = 0; stream < kStreams; ++stream) {
      add_block<Bits, 1, false>(tiles[stream].codes + block * kBytes,
                                tiles[stream].scales + block * kTileRows, x + block, 0,
                                totals + stream);
    }
  }
  __builtin_memcpy(out, totals, sizeof totals);
}

#include "cpu/table.inc"

}  // namespace

const Kernels kAvx2 = kTable;

}  // namespace edgellm::cpu
