// Kernels for any CPU, on the compiler's 128-bit vectors.
#include "cpu/common/kernels.h"

namespace edgellm::cpu {
namespace {

constexpr int kLanes = 4, kRegisters = 16;
using Vec = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Vec splat(float x) { return Vec{x, x, x, x}; }
inline Vec vmax(Vec a, Vec b) { return a > b ? a : b; }
inline Vec fused(Vec a, Vec b, Vec c) { return a * b + c; }
inline void conceal(Ints& v) { asm volatile("" : "+m"(v)); }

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

constexpr bool kPairedAttention = false;
constexpr int kMatmulVecs = 4, kMatmulTokens = 2, kFewTokens = 4;
constexpr int64_t kPanelBytes = 20 * 1024;

#include "cpu/common/vectors.inc"

// For values within +-2^22.
inline Ints nearest(Vec x) {
  return (Ints)((Unsigned)(x + kRoundingShift) - (Unsigned)splat(kRoundingShift));
}

using Words = uint16_t __attribute__((vector_size(16)));

// 16 products of a centred 4- or 5-bit weight fit 16 bits, so each half of a lane sums its own.
template <int Bits, class Block>
struct Dot {
  static constexpr int kSteps = 8;
  static constexpr float kLimit = 127;

  // A byte of weights holds an even and an odd input, so each eight are stored as 0 2 4 6 1 3 5 7.
  static void pack(const Ints* rounded, Block& block) {
    uint32_t halves[2] = {};
    for (int i = 0; i < kBlock; ++i) {
      const int32_t value = rounded[i / kLanes][i % kLanes];
      block.values[i / 8 * 8 + i % 2 * 4 + i % 8 / 2] = static_cast<int8_t>(value);
      halves[i % 8 / 4] -= static_cast<uint32_t>(value) << (Bits - 1);
    }
    block.offset = static_cast<int32_t>((halves[0] & 0xffff) | halves[1] << 16);
  }
  static Words inputs(const Block& x, int step) { return (Words)broadcast(x.values + step * 4); }
  static Ints start(const Block& x) { return broadcast(&x.offset); }
  static Ints add(Ints sums, Ints w, Words x, int) {
    using Signed = int16_t __attribute__((vector_size(16)));
    const Words even = (Words)((Signed)(x << 8) >> 8), odd = (Words)((Signed)x >> 8);
    return (Ints)((Words)sums + ((Words)w & 255) * even + ((Words)w >> 8) * odd);
  }
  static Vec finish(Ints sums) {
    return to_floats(((Ints)((Unsigned)sums << 16) >> 16) + (sums >> 16));
  }
};

// 8-bit weights are multiplied as floats, an input at a time, which the sums' bits then hold.
template <class Block>
struct Dot<8, Block> {
  static constexpr int kSteps = kBlock;
  static constexpr float kLimit = sizeof(Block) == sizeof(Int16Block) ? 32767 : 127;

  static void pack(const Ints* rounded, Block& block) {
    for (int i = 0; i < kBlock; ++i) block.values[i] = rounded[i / kLanes][i % kLanes];
  }
  static Ints weights(const uint8_t* codes, int step) {
    return (Ints)to_floats((load_as<Ints>(codes + step / 4 * 64) >> step % 4 * 8 & 255) - 128);
  }
  static Vec inputs(const Block& x, int step) { return splat(x.values[step]); }
  static Ints start(const Block&) { return Ints{}; }
  static Ints add(Ints sums, Ints w, Vec x, int) { return (Ints)((Vec)sums + (Vec)w * x); }
  static Vec finish(Ints sums) { return (Vec)sums; }
};

#include "cpu/common/blocks.inc"
using ManyTokens = ByToken;
#include "cpu/common/table.inc"

}  // namespace

const Kernels kPortable = kTable;

}  // namespace edgellm::cpu
