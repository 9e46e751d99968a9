// What the x86 sets share: weights stay unsigned, and a block's sum starts from an offset that
// takes their mid code out. The set supplies narrow_to_bytes and narrow_to_words.

// Hides a value from the compiler, which would regroup a block's sums into a tree and spill them.
template <class Vector>
inline void conceal(Vector& v) {
#ifndef EDGELLM_EMULATED
  asm volatile("" : "+v"(v));
#endif
  (void)v;
}

template <int Bits, class Block>
struct UnsignedDot {
  static constexpr bool kWords = sizeof(Block) == sizeof(Int16Block);
  static constexpr int kSteps = kWords ? 16 : 8;

  // A byte of weights holds an even and an odd input, and so does a word of 8-bit ones. Each eight
  // are stored as 0 2 4 6 1 3 5 7 for the first, and each four as 0 2 1 3 for the second.
  [[gnu::always_inline]] static void pack(const Ints* rounded, Block& block) {
    Unsigned total = {};
    for (int i = 0; i < kBlock / kLanes; ++i) total += (Unsigned)rounded[i];
    block.offset = static_cast<int32_t>(0u - (sum(total) << (Bits - 1)));
    if constexpr (kWords) {
      narrow_to_words(rounded, block.values);
    } else {
      __m256i bytes = narrow_to_bytes(rounded);
      const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
      if (Bits < 8) bytes = _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(order));
      __builtin_memcpy(block.values, &bytes, sizeof bytes);
    }
  }

  static Ints weights(const uint8_t* codes, int step) {
    if (!kWords) return load_as<Ints>(codes + step * 64);
    return (Ints)(load_as<Unsigned>(codes + step / 2 * 64) >> step % 2 * 8 & 0x00ff00ff);
  }
  static Ints inputs(const Block& x, int step) {
    return broadcast(reinterpret_cast<const char*>(x.values) + step * 4);
  }
  static Ints start(const Block& x) { return broadcast(&x.offset); }
  static Vec finish(Ints sums) { return to_floats(sums); }
};
