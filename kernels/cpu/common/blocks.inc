// One block of an integer matmul: 32 activations against some vectors of a tile's rows. The
// instruction set supplies Dot<Bits, Block>.

constexpr int kTileVecs = kTileRows / kLanes;  // a vector holds four bytes of each of kLanes rows
constexpr int kPairVecs = kStreams * kTileVecs;

// Each stage takes all the blocks, so that their long chains overlap.
template <int Bits, int Count, class Block>
[[gnu::always_inline]] inline void quantize_blocks(const float* x, Block* blocks) {
  constexpr float kLimit = Dot<Bits, Block>::kLimit;
  // Comparing bits lets NaN win, so that it reaches the output.
  auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
  float inverses[Count];
#pragma GCC unroll 8
  for (int b = 0; b < Count; ++b) {
    Ints largest = (Ints)load(x + b * kBlock) & INT32_MAX;
    for (int i = kLanes; i < kBlock; i += kLanes) {
      largest = larger(largest, (Ints)load(x + b * kBlock + i) & INT32_MAX);
    }
    const float peak = ((Vec)reduce(largest, larger))[0];
    inverses[b] = kLimit / (peak > 1e-30f ? peak : kInfinity);
    blocks[b].scale = peak / kLimit;
  }
#pragma GCC unroll 8
  for (int b = 0; b < Count; ++b) {
    Ints rounded[kBlock / kLanes];
    for (int i = 0; i < kBlock; i += kLanes) {
      rounded[i / kLanes] = nearest(load(x + b * kBlock + i) * inverses[b]);
    }
    Dot<Bits, Block>::pack(rounded, blocks[b]);
  }
}

// The weights that meet the activations' bytes 4 * step to 4 * step + 3. A 5-bit block ends with a
// group of top bits, in which bit `step` of each byte belongs to this vector's code in that place.
template <int Bits, class Block>
[[gnu::always_inline]] inline Ints unpack(const uint8_t* codes, int step) {
  if constexpr (Bits == 8) {
    return Dot<Bits, Block>::weights(codes, step);
  } else {
    const Unsigned low = load_as<Unsigned>(codes + step / 2 * 64) >> step % 2 * 4 & 0x0f0f0f0f;
    if (Bits == 4) return (Ints)low;
    const Unsigned tops = load_as<Unsigned>(codes + 4 * 64);
    return (Ints)(low | ((step < 4 ? tops << (4 - step) : tops >> (step - 4)) & 0x10101010));
  }
}

// Sums a block with dot products, each of which serves one token.
struct ByToken {
  static constexpr int kTokensAtOnce = 1;

  // The instruction whose rate is this CPU's peak.
  template <class Inputs>
  static Ints at_peak(Ints sums, Ints w, Inputs x) {
    return Dot<4, Int8Block>::add(sums, w, x, 0);
  }

  // Puts two successive steps' weights in the order that sum_block reads.
  static void arrange(Ints&, Ints&) {}

  // `weights(step, vector)` gives the weights. Tokens lie `stride` blocks apart.
  template <int Bits, int Tokens, int Vecs, class Block, class Weights>
  [[gnu::always_inline]] static void sum_block(Weights weights, const Block* x, int64_t stride,
                                               Ints (*sums)[Vecs]) {
    using Op = Dot<Bits, Block>;
#pragma GCC unroll 16
    for (int t = 0; t < Tokens; ++t) {
      for (int v = 0; v < Vecs; ++v) sums[t][v] = Op::start(x[t * stride]);
    }
#pragma GCC unroll 16
    for (int step = 0; step < Op::kSteps; ++step) {
      Ints w[Vecs];
#pragma GCC unroll 16
      for (int v = 0; v < Vecs; ++v) w[v] = weights(step, v);
#pragma GCC unroll 16
      for (int t = 0; t < Tokens; ++t) {
        const auto inputs = Op::inputs(x[t * stride], step);
#pragma GCC unroll 16
        for (int v = 0; v < Vecs; ++v) sums[t][v] = Op::add(sums[t][v], w[v], inputs, step);
      }
    }
  }
};
