// The primitives that both Arm sets share: NEON with its dot products.

constexpr int kLanes = 4, kRegisters = 32;
using Vec = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Vec splat(float x) { return vdupq_n_f32(x); }
inline Vec vmax(Vec a, Vec b) { return vmaxq_f32(a, b); }
inline Vec fused(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Ints nearest(Vec x) { return vcvtnq_s32_f32(x); }
inline void conceal(Ints& v) { asm volatile("" : "+w"(v)); }

inline Vec load(const Half* x) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(x))); }

inline Vec load(const int8_t* x) {
  int32_t bytes;
  __builtin_memcpy(&bytes, x, sizeof bytes);
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(bytes))))));
}

inline void store(Half* y, Vec v) { vst1_u16(y, vreinterpret_u16_f16(vcvt_f16_f32(v))); }

constexpr bool kPairedAttention = false;  // 16-bit products are no faster than floats here
constexpr int kMatmulVecs = 4, kMatmulTokens = 4, kFewTokens = 4;
constexpr int64_t kPanelBytes = 32 * 1024;

#include "cpu/common/vectors.inc"

// Both sides are signed bytes. A 16-bit activation is 256 * high + low, and takes two passes.
template <int Bits, class Block>
struct Dot {
  static constexpr bool kWords = sizeof(Block) == sizeof(Int16Block);
  static constexpr int kSteps = kWords ? 16 : 8;
  static constexpr float kLimit = kWords ? 127 * 256 + 127 : 127;

  // High bytes come first. For nibbles, each eight are stored as 0 2 4 6 1 3 5 7.
  static void pack(const Ints* rounded, Block& block) {
    int8_t* out = reinterpret_cast<int8_t*>(block.values);
    int32_t total = 0;
    for (int i = 0; i < kBlock; i += 16, rounded += 4) {
      const int16x8_t a = vcombine_s16(vmovn_s32(rounded[0]), vmovn_s32(rounded[1]));
      const int16x8_t b = vcombine_s16(vmovn_s32(rounded[2]), vmovn_s32(rounded[3]));
      const int8x16_t low = vcombine_s8(vmovn_s16(a), vmovn_s16(b));
      const uint8x16_t order{0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
      if (kWords) vst1q_s8(out + i, vcombine_s8(vrshrn_n_s16(a, 8), vrshrn_n_s16(b, 8)));
      vst1q_s8(out + kWords * kBlock + i, Bits < 8 ? vqtbl1q_s8(low, order) : low);
      total += vaddlvq_s8(low);
    }
    block.offset = -total * (1 << (Bits - 1));
  }

  static Ints weights(const uint8_t* codes, int step) {
    return (Ints)(load_as<Unsigned>(codes + step % 8 * 64) ^ 0x80808080);
  }
  // Those of four steps.
  static int8x16_t inputs(const Block& x, int step) {
    return vld1q_s8(reinterpret_cast<const int8_t*>(x.values) + step / 4 * 16);
  }
  static Ints start(const Block& x) { return Bits < 8 ? broadcast(&x.offset) : Ints{}; }
  static Ints before(int step, Ints sums) { return step == 8 ? (Ints)vshlq_n_s32(sums, 8) : sums; }
  [[gnu::always_inline]] static Ints add(Ints sums, Ints w, int8x16_t x, int step) {
    sums = before(step, sums);
    if (step % 4 == 0) return vdotq_laneq_s32(sums, (int8x16_t)w, x, 0);
    if (step % 4 == 1) return vdotq_laneq_s32(sums, (int8x16_t)w, x, 1);
    if (step % 4 == 2) return vdotq_laneq_s32(sums, (int8x16_t)w, x, 2);
    return vdotq_laneq_s32(sums, (int8x16_t)w, x, 3);
  }
  static Vec finish(Ints sums) { return to_floats(sums); }
};

#include "cpu/common/blocks.inc"
