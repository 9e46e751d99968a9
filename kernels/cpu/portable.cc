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

constexpr int int8_place(int i) { return i / 8 * 8 + i % 2 * 4 + i % 8 / 2; }
constexpr int int16_place(int i) { return i / 4 * 4 + i % 2 * 2 + i % 4 / 2; }

// The products below subtract the weights' zero point themselves.
void round_block(const float* x, Int8Block& block) {
  int32_t rounded[kBlock];
  block.scale = round_to(x, 127, rounded);
  for (int i = 0; i < kBlock; ++i) block.values[int8_place(i)] = static_cast<int8_t>(rounded[i]);
}

void round_block(const float* x, Int16Block& block) {
  int32_t rounded[kBlock];
  block.scale = round_to(x, 32767, rounded);
  for (int i = 0; i < kBlock; ++i) block.values[int16_place(i)] = static_cast<int16_t>(rounded[i]);
}

// One row of a tile's block, in the order of the activations.
inline void unpack(const uint8_t* codes, const Int8Block*, int16_t* row) {
  for (int byte = 0; byte < 16; ++byte) {
    const int stored = codes[byte / 4 * 64 + byte % 4];
    row[int8_place(2 * byte)] = static_cast<int16_t>((stored & 15) - 8);
    row[int8_place(2 * byte + 1)] = static_cast<int16_t>((stored >> 4) - 8);
  }
}

inline void unpack(const uint8_t* codes, const Int16Block*, int16_t* row) {
  for (int byte = 0; byte < kBlock; ++byte) {
    row[int16_place(byte)] = static_cast<int16_t>(codes[byte / 4 * 64 + byte % 4] - 128);
  }
}

template <class Block>
void multiply_tile(Tile tile, const Block* x, int64_t tokens, float* out, float*) {
  auto [codes, scales, blocks] = tile;
  __builtin_memset(out, 0, tokens * kTileRows * sizeof(float));
  for (int64_t block = 0; block < blocks; ++block, codes += 8 * sizeof x->values) {
    int16_t weights[kTileRows][kBlock];
    float scale[kTileRows];
    convert(scales + block * kTileRows, kTileRows, scale);
    for (int row = 0; row < kTileRows; ++row) unpack(codes + row * 4, x, weights[row]);

    for (int64_t token = 0; token < tokens; ++token) {
      const Block& input = x[token * blocks + block];
      int16_t values[kBlock];
      for (int i = 0; i < kBlock; ++i) values[i] = input.values[i];
      for (int row = 0; row < kTileRows; ++row) {
        int32_t dot = 0;
#pragma GCC unroll 1  // as a loop, it is recognised as a dot product and vectorised
        for (int i = 0; i < kBlock; ++i) dot += weights[row][i] * values[i];
        out[token * kTileRows + row] += static_cast<float>(dot) * (scale[row] * input.scale);
      }
    }
  }
}

template <class Block>
void multiply_tiles(const Tile* tiles, const Block* x, float (*out)[kTileRows]) {
  for (int stream = 0; stream < kStreams; ++stream)
    multiply_tile(tiles[stream], x, 1, out[stream], nullptr);
}

#include "cpu/linear.inc"
#include "cpu/cells.inc"
#include "cpu/attention.inc"

}  // namespace

const Kernels kPortable = kTable;

}  // namespace edgellm::cpu
