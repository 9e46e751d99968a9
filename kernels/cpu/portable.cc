// Kernels for any CPU, on the compiler's 128-bit vectors.
#include "cpu/kernels.h"

namespace edgellm::cpu {
namespace {

constexpr int kLanes = 4;
using Vec = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Vec splat(float x) { return Vec{x, x, x, x}; }
inline Vec vmax(Vec a, Vec b) { return a > b ? a : b; }

inline Vec sum_each(const Vec* v) {
  Vec sums;
  for (int i = 0; i < kLanes; ++i) sums[i] = (v[i][0] + v[i][1]) + (v[i][2] + v[i][3]);
  return sums;
}

inline Vec load(const Half* x) {
  const Ints bits = {x[0], x[1], x[2], x[3]}, magnitude = bits & 0x7fff;
  const Ints normal = (magnitude << 13) + (112 << 23);
  const Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
  const Ints wide = magnitude < 0x400    ? subnormal
                    : magnitude < 0x7c00 ? normal
                                         : normal | 0x7f800000;
  return (Vec)(wide | ((bits > 0x7fff) & INT32_MIN));
}

inline Vec load(const int8_t* x) {
  return __builtin_convertvector((Ints{x[0], x[1], x[2], x[3]}), Vec);
}

inline void store(Half* y, Vec v) {
  const Ints bits = (Ints)v & INT32_MAX;
  // Beside 0.5, a float's last place is a subnormal half's, so the addition does the rounding.
  const Ints subnormal = (Ints)((Vec)bits + 0.5f) - 0x3f000000;
  const Ints normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  for (int i = 0; i < kLanes; ++i) {
    const int32_t magnitude = bits[i] > 0x7f800000    ? 0x7e00
                              : bits[i] >= 0x47800000 ? 0x7c00
                              : bits[i] < 0x38800000  ? subnormal[i]
                                                      : normal[i];
    y[i] = static_cast<Half>(magnitude | (((Ints)v)[i] < 0 ? 0x8000 : 0));
  }
}

#include "cpu/floats.inc"

// Rounds a block to integers within +-limit, and returns their scale.
float round_to(const float* x, float limit, int32_t* rounded) {
  // Comparing bits lets NaN win, so that it reaches the output.
  Ints largest = {};
  for (int i = 0; i < kBlock; i += kLanes) {
    const Ints bits = (Ints)load(x + i) & INT32_MAX;
    largest = bits > largest ? bits : largest;
  }
  for (int i = 1; i < kLanes; ++i) largest[0] = largest[i] > largest[0] ? largest[i] : largest[0];
  const float peak = ((Vec)largest)[0];
  const bool usable = peak > 1e-30f && peak < kInfinity;
  for (int i = 0; i < kBlock; ++i) {
    rounded[i] = usable ? static_cast<int32_t>(__builtin_rintf(x[i] * (limit / peak))) : 0;
  }
  return peak / limit;
}

using Shorts = int16_t __attribute__((vector_size(16)));
constexpr int kQuads = kTileRows / kLanes;  // a vector holds four bytes of each of four rows

// Each eight are stored as 0 4 1 5 2 6 3 7: a pair meets the same nibble of a row's two shorts.
void round_block(const float* x, Int8Block& block) {
  int32_t rounded[kBlock], sums[2] = {};
  block.scale = round_to(x, 127, rounded);
  for (int i = 0; i < kBlock; ++i) {
    block.values[i / 8 * 8 + i % 4 * 2 + i % 8 / 4] = static_cast<int8_t>(rounded[i]);
    sums[i % 8 / 4] += rounded[i];
  }
  for (int i = 0; i < 2; ++i) block.zero_point[i] = static_cast<int16_t>(-8 * sums[i]);
}

void round_block(const float* x, Int16Block& block) {
  int32_t rounded[kBlock];
  block.scale = round_to(x, 32767, rounded);
  for (int i = 0; i < kBlock; ++i) block.values[i] = static_cast<int16_t>(rounded[i]);
}

void round_block(const float* x, Int7Block& block) {
  int32_t rounded[kBlock];
  block.scale = round_to(x, 64, rounded);
  for (int i = 0; i < kBlock; ++i) block.values[i] = static_cast<int8_t>(rounded[i]);
}

template <class Vector>
inline Vector load_as(const void* bytes) {
  Vector v;
  __builtin_memcpy(&v, bytes, sizeof v);
  return v;
}

inline Shorts broadcast_pair(const int16_t* pair) {
  return (Shorts)(Ints{} + load_as<int32_t>(pair));
}

// A block's 16 sums, before its scales.
template <int Bits>
inline void sum_block(const uint8_t* codes, const Int8Block& x, Vec* out) {
  int16_t values[kBlock];
  for (int i = 0; i < kBlock; ++i) values[i] = x.values[i];
  Shorts sums[kQuads];
  for (Shorts& lanes : sums) lanes = broadcast_pair(x.zero_point);
  for (int group = 0; group < 4; ++group) {
    for (int nibble = 0; nibble < 4; ++nibble) {
      const Shorts input = broadcast_pair(values + group * 8 + nibble * 2);
      for (int quad = 0; quad < kQuads; ++quad) {
        Shorts w = load_as<Shorts>(codes + group * 64 + quad * 16) >> 4 * nibble & 15;
        if constexpr (Bits == 5) {
          const int place = nibble / 2 * 8 + 2 * group + nibble % 2;
          w |= (load_as<Shorts>(codes + 4 * 64 + quad * 16) >> place & 1) << 4;
        }
        sums[quad] += w * input;
      }
    }
  }
  for (int quad = 0; quad < kQuads; ++quad) {
    const Ints pairs = (Ints)sums[quad], low = ((pairs & 0xffff) ^ 0x8000) - 0x8000;
    out[quad] = __builtin_convertvector(low + (pairs >> 16), Vec);
  }
}

// The same for INT8 weights.
template <int Bits, class Block>
inline void sum_block(const uint8_t* codes, const Block& x, Vec* out) {
  for (int quad = 0; quad < kQuads; ++quad) out[quad] = Vec{};
  for (int group = 0; group < 8; ++group) {
    for (int byte = 0; byte < 4; ++byte) {
      const Vec input = splat(x.values[group * 4 + byte]);
      for (int quad = 0; quad < kQuads; ++quad) {
        const Ints stored = load_as<Ints>(codes + group * 64 + quad * 16) >> 8 * byte & 255;
        out[quad] += __builtin_convertvector(stored - 128, Vec) * input;
      }
    }
  }
}

template <int Bits, class Block>
void multiply_tile(Tile tile, const Block* x, int64_t tokens, float* out, float*) {
  __builtin_memset(out, 0, tokens * kTileRows * sizeof(float));
  for (int64_t block = 0; block < tile.blocks; ++block) {
    const uint8_t* codes = tile.codes + block * Bits * 64;
    Vec scales[kQuads], sums[kQuads];
    for (int quad = 0; quad < kQuads; ++quad) {
      scales[quad] = load(tile.scales + block * kTileRows + quad * kLanes);
    }
    for (int64_t token = 0; token < tokens; ++token) {
      const Block& input = x[token * tile.blocks + block];
      sum_block<Bits>(codes, input, sums);
      for (int quad = 0; quad < kQuads; ++quad) {
        float* total = out + token * kTileRows + quad * kLanes;
        store(total, load(total) + sums[quad] * (scales[quad] * input.scale));
      }
    }
  }
}

template <int Bits, class Block>
void multiply_tiles(const Tile* tiles, const Block* x, float (*out)[kTileRows]) {
  for (int stream = 0; stream < kStreams; ++stream)
    multiply_tile<Bits>(tiles[stream], x, 1, out[stream], nullptr);
}

#include "cpu/table.inc"

}  // namespace

const Kernels kPortable = kTable;

}  // namespace edgellm::cpu
