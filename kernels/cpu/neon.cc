// Kernels for 64-bit Arm with the dot-product instructions: Jetson Orin, Raspberry Pi 5 and later.
#include <arm_neon.h>

#include "cpu/kernels.h"

namespace edgellm::cpu {
namespace {

constexpr int kLanes = 4;
using Vec = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Vec splat(float x) { return vdupq_n_f32(x); }
inline Vec vmax(Vec a, Vec b) { return vmaxq_f32(a, b); }

inline Vec sum_each(const Vec* v) {
  return vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3]));
}

inline Vec load(const Half* x) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(x))); }

inline Vec load(const int8_t* x) {
  int32_t bytes;
  __builtin_memcpy(&bytes, x, sizeof bytes);
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(bytes))))));
}

inline void store(Half* y, Vec v) { vst1_u16(y, vreinterpret_u16_f16(vcvt_f16_f32(v))); }

#include "cpu/floats.inc"

constexpr uintptr_t kPrefetchBytes = 1024;
constexpr int kQuads = kTileRows / kLanes;  // a vector holds four bytes of each of four rows

// Rounds a block to integers within +-limit, and returns their scale.
inline float round_to(const float* x, float limit, int16x8_t* rounded) {
  // Arm's maximum passes NaN on, so it reaches the output.
  float32x4_t largest = vdupq_n_f32(0);
  for (int i = 0; i < kBlock; i += kLanes) largest = vmaxq_f32(largest, vabsq_f32(load(x + i)));
  const float peak = vmaxvq_f32(largest), inverse = peak > 1e-30f ? limit / peak : 0;
  for (int i = 0; i < 4; ++i) {
    rounded[i] = vcombine_s16(vmovn_s32(vcvtnq_s32_f32(load(x + 8 * i) * inverse)),
                              vmovn_s32(vcvtnq_s32_f32(load(x + 8 * i + 4) * inverse)));
  }
  return peak / limit;
}

inline int8x16_t low_bytes(int16x8_t first, int16x8_t second) {
  return vcombine_s8(vmovn_s16(first), vmovn_s16(second));
}

// A weight byte holds an even and an odd input, so the even ones are stored first.
inline void round_block(const float* x, Int8Block& block) {
  int16x8_t v[4];
  block.scale = round_to(x, 127, v);
  const int8x16_t first = low_bytes(v[0], v[1]), second = low_bytes(v[2], v[3]);
  vst1q_s8(block.values, vuzp1q_s8(first, second));
  vst1q_s8(block.values + 16, vuzp2q_s8(first, second));
  block.zero_point[0] = static_cast<int16_t>(-8 * vaddlvq_s8(first));
  block.zero_point[1] = static_cast<int16_t>(-8 * vaddlvq_s8(second));
}

// Each value is 256 * high + low, both signed bytes. The high ones are stored first.
inline void round_block(const float* x, Int16Block& block) {
  int16x8_t v[4];
  block.scale = round_to(x, 127 * 256 + 127, v);
  int8_t* bytes = reinterpret_cast<int8_t*>(block.values);
  for (int i = 0; i < 2; ++i) {
    vst1q_s8(bytes + 16 * i, vcombine_s8(vrshrn_n_s16(v[2 * i], 8), vrshrn_n_s16(v[2 * i + 1], 8)));
    vst1q_s8(bytes + kBlock + 16 * i, low_bytes(v[2 * i], v[2 * i + 1]));
  }
}

inline void round_block(const float* x, Int7Block& block) {
  int16x8_t v[4];
  block.scale = round_to(x, 64, v);
  for (int i = 0; i < 2; ++i) vst1q_s8(block.values + 16 * i, low_bytes(v[2 * i], v[2 * i + 1]));
}

// A block of four rows, as eight vectors. Vector i meets the activations' bytes 4i to 4i + 3.
template <int Bits>
[[gnu::always_inline]] inline void split_codes(const uint8_t* codes, int8x16_t* w) {
  if constexpr (Bits == 8) {
    for (int i = 0; i < 8; ++i) {
      w[i] = vreinterpretq_s8_u8(veorq_u8(vld1q_u8(codes + i * 64), vdupq_n_u8(128)));
    }
  } else {
    for (int group = 0; group < 4; ++group) {
      const uint8x16_t bytes = vld1q_u8(codes + group * 64);
      uint8x16_t low = vandq_u8(bytes, vdupq_n_u8(15)), high = vshrq_n_u8(bytes, 4);
      if constexpr (Bits == 5) {
        const uint8x16_t tops = vld1q_u8(codes + 4 * 64), place = vdupq_n_u8(16);
        low = vbslq_u8(place, vshlq_u8(tops, vdupq_n_s8(4 - 2 * group)), low);
        high = vbslq_u8(place, vshlq_u8(tops, vdupq_n_s8(3 - 2 * group)), high);
      }
      w[group] = vreinterpretq_s8_u8(low);
      w[4 + group] = vreinterpretq_s8_u8(high);
    }
  }
}

[[gnu::always_inline]] inline int32x4_t add_products(int32x4_t sums, const int8x16_t* w,
                                                     const int8_t* x) {
  for (int half = 0; half < 2; ++half, w += 4) {
    const int8x16_t inputs = vld1q_s8(x + 16 * half);
    sums = vdotq_laneq_s32(sums, w[0], inputs, 0);
    sums = vdotq_laneq_s32(sums, w[1], inputs, 1);
    sums = vdotq_laneq_s32(sums, w[2], inputs, 2);
    sums = vdotq_laneq_s32(sums, w[3], inputs, 3);
  }
  return sums;
}

[[gnu::always_inline]] inline int32x4_t sum_block(const int8x16_t* w, const Int8Block& x) {
  return add_products(vdupq_n_s32(x.zero_point[0] + x.zero_point[1]), w, x.values);
}

[[gnu::always_inline]] inline int32x4_t sum_block(const int8x16_t* w, const Int16Block& x) {
  const int8_t* bytes = reinterpret_cast<const int8_t*>(x.values);
  return add_products(vshlq_n_s32(add_products(vdupq_n_s32(0), w, bytes), 8), w, bytes + kBlock);
}

[[gnu::always_inline]] inline int32x4_t sum_block(const int8x16_t* w, const Int7Block& x) {
  return add_products(vdupq_n_s32(0), w, x.values);
}

// Adds one block of four rows to a token's total.
template <class Block>
[[gnu::always_inline]] inline void add_block(const int8x16_t* w, Vec scales, const Block& x,
                                             Vec& total) {
  total += (Vec)vcvtq_f32_s32(sum_block(w, x)) * (scales * x.scale);
}

template <int Bits>
inline void prefetch_block(Tile tile, int64_t block) {
  for (int line = 0; line < Bits; ++line) {
    prefetch(tile.codes + (block * Bits + line) * 64, kPrefetchBytes);
  }
  prefetch(tile.scales + block * kTileRows, kPrefetchBytes / 4);
}

// Four rows at a time, so that their split codes and the tokens' totals all stay in registers.
template <int Bits, int Tokens, class Block>
inline void multiply_tokens(Tile tile, const Block* x, float* out) {
  for (int quad = 0; quad < kQuads; ++quad) {
    Vec totals[Tokens] = {};
    for (int64_t block = 0; block < tile.blocks; ++block) {
      int8x16_t w[8];
      if (quad == 0) prefetch_block<Bits>(tile, block);
      split_codes<Bits>(tile.codes + block * Bits * 64 + quad * 16, w);
      const Vec scales = load(tile.scales + block * kTileRows + quad * kLanes);
#pragma GCC unroll 8
      for (int t = 0; t < Tokens; ++t) add_block(w, scales, x[t * tile.blocks + block], totals[t]);
    }
    for (int t = 0; t < Tokens; ++t) store(out + t * kTileRows + quad * kLanes, totals[t]);
  }
}

template <int Bits, class Block>
void multiply_tile(Tile tile, const Block* x, int64_t tokens, float* out, float*) {
  in_groups<8>(tokens, [&](auto count, int64_t t) {
    multiply_tokens<Bits, count.value>(tile, x + t * tile.blocks, out + t * kTileRows);
  });
}

template <int Bits, class Block>
void multiply_tiles(const Tile* tiles, const Block* x, float (*out)[kTileRows]) {
  Vec totals[kStreams][kQuads] = {};
  for (int64_t block = 0; block < tiles->blocks; ++block) {
#pragma GCC unroll 2
    for (int stream = 0; stream < kStreams; ++stream) {
      const Tile tile = tiles[stream];
      prefetch_block<Bits>(tile, block);
#pragma GCC unroll 4
      for (int quad = 0; quad < kQuads; ++quad) {
        int8x16_t w[8];
        split_codes<Bits>(tile.codes + block * Bits * 64 + quad * 16, w);
        add_block(w, load(tile.scales + block * kTileRows + quad * kLanes), x[block],
                  totals[stream][quad]);
      }
    }
  }
  __builtin_memcpy(out, totals, sizeof totals);
}

#include "cpu/table.inc"

}  // namespace

const Kernels kNeon = kTable;

}  // namespace edgellm::cpu
