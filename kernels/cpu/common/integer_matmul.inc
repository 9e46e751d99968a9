// A pair of integer tiles times any number of tokens. Every path adds a token's blocks in order
// with the same float operations, so its sums do not depend on the tokens beside it.

// Decode reads each weight once, so it waits on memory unless it asks this far ahead.
constexpr uintptr_t kPrefetchBytes = 4096;

struct TilePair {
  const uint8_t* codes[kStreams];
  const Half* scales[kStreams];
  int64_t blocks;

  template <int Bits, class Block>
  [[gnu::always_inline]] Ints weights(int64_t block, int step, int vector) const {
    const uint8_t* vector_codes = codes[vector / kTileVecs] + vector % kTileVecs * sizeof(Ints);
    return unpack<Bits, Block>(vector_codes + block * Bits * 64, step);
  }
  [[gnu::always_inline]] Vec scale(int64_t block, int vector) const {
    return load(scales[vector / kTileVecs] + block * kTileRows + vector % kTileVecs * kLanes);
  }

  // Asks for the codes that lie `ahead` bytes from a block's, and their scales.
  template <int Bits, bool Once>
  [[gnu::always_inline]] void prefetch_block(int64_t block, uintptr_t ahead) const {
#pragma GCC unroll 2
    for (int tile = 0; tile < kStreams; ++tile) {
#pragma GCC unroll 8
      for (int line = 0; line < Bits; ++line) {
        prefetch<Once>(codes[tile] + block * Bits * 64, ahead + line * 64);
      }
      prefetch<Once>(scales[tile] + block * kTileRows, ahead / (2 * Bits));
    }
  }
};

// Adds one block to the tokens' totals, as many vectors at a time as the registers hold.
template <class Method, int Bits, int Tokens, class Block, class Weights, class Scales>
[[gnu::always_inline]] inline void add_block(Weights weights, Scales scales, const Block* x,
                                             int64_t stride, Vec (*totals)[kPairVecs]) {
#pragma GCC unroll 16
  for (int first = 0; first < kPairVecs; first += kMatmulVecs) {
    // Or the compiler would keep the activations from one pass to the next, and spill the sums.
    asm volatile("" : "+r"(x));
    Ints sums[Tokens][kMatmulVecs];
    Method::template sum_block<Bits, Tokens, kMatmulVecs>(
        [&](int step, int v) __attribute__((always_inline)) { return weights(step, first + v); }, x,
        stride, sums);
#pragma GCC unroll 16
    for (int v = 0; v < kMatmulVecs; ++v) {
      const Vec scale = scales(first + v);
#pragma GCC unroll 16
      for (int t = 0; t < Tokens; ++t) {
        Vec& total = totals[t][first + v];
        total = mul_add(Dot<Bits, Block>::finish(sums[t][v]), scale * x[t * stride].scale, total);
      }
    }
  }
}

template <int Tokens>
[[gnu::always_inline]] inline void store_totals(const Vec (*totals)[kPairVecs], float* out) {
#pragma GCC unroll 64
  for (int i = 0; i < Tokens * kPairVecs; ++i) {
    store(out + i * kLanes, totals[i / kPairVecs][i % kPairVecs]);
  }
}

// For a few tokens: weights are unpacked in registers, as they arrive from memory.
template <int Bits, int Tokens, class Block>
[[gnu::noinline]] void multiply_packed(const TilePair pair, const Block* x, uintptr_t ahead,
                                       bool once, float* out) {
  Vec totals[Tokens][kPairVecs] = {};
  for (int64_t block = 0; block < pair.blocks; ++block) {
    if (once) {
      pair.prefetch_block<Bits, true>(block, ahead);
    } else {
      pair.prefetch_block<Bits, false>(block, ahead);
    }
    add_block<ByToken, Bits, Tokens>(
        [&](int step, int v)
            __attribute__((always_inline)) { return pair.weights<Bits, Block>(block, step, v); },
        [&](int v) __attribute__((always_inline)) { return pair.scale(block, v); }, x + block,
        pair.blocks, totals);
  }
  store_totals<Tokens>(totals, out);
}

template <int Bits, class Block>
struct Unpacked {
  Ints weights[Dot<Bits, Block>::kSteps][kPairVecs];
  Vec scales[kPairVecs];
};

// Fetches the weights that come next a little at a time, while others are multiplied.
struct Lookahead {
  uintptr_t codes[kStreams], pace;

  [[gnu::always_inline]] void advance() {
    for (uintptr_t& next : codes) {
      prefetch(reinterpret_cast<const void*>(next), 0);
      prefetch(reinterpret_cast<const void*>(next), 64);
      next += pace;
    }
  }
};

// For many tokens, which share the work of unpacking. With `resume`, it adds to `out`.
template <int Bits, int Tokens, class Block>
[[gnu::noinline]] void multiply_unpacked(const Unpacked<Bits, Block>* panel, int64_t blocks,
                                         const Block* x, int64_t stride, bool resume, float* out,
                                         Lookahead& lookahead) {
  Vec totals[Tokens][kPairVecs];
#pragma GCC unroll 64
  for (int i = 0; i < Tokens * kPairVecs; ++i) {
    totals[i / kPairVecs][i % kPairVecs] = resume ? load(out + i * kLanes) : Vec{};
  }
  Lookahead local_lookahead = lookahead;
  for (const auto* end = panel + blocks; panel < end; ++panel, ++x) {
    local_lookahead.advance();
    add_block<ManyTokens, Bits, Tokens>(
        [&](int step, int v) __attribute__((always_inline)) { return panel->weights[step][v]; },
        [&](int v) __attribute__((always_inline)) { return panel->scales[v]; }, x, stride, totals);
  }
  lookahead = local_lookahead;
  store_totals<Tokens>(totals, out);
}

// Keeping weights out of the caches gains 3% on AMD's cores. It has not been timed on others.
inline bool streams_past_caches() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Writes [tokens][32] sums to `out`, and hands each group of tokens to `epilogue` as soon as its
// sums are whole. `next` is the pair that this thread is likely to take next.
template <int Bits, class Block, class Epilogue>
void multiply_pair(const TilePair& pair, const TilePair& next, const Block* x, int64_t tokens,
                   float* out, const Epilogue& epilogue) {
  if (tokens <= kFewTokens) {
    return in_groups<kMatmulTokens>(tokens, [&](auto count, int64_t t) {
      epilogue.prefetch_rows(t, count.value);
      // Each pass over the tiles asks for its share of the next ones, so memory never rests.
      const uintptr_t ahead = kPrefetchBytes + (t ? pair.blocks * Bits * 64 * t / tokens : 0);
      multiply_packed<Bits, count.value>(pair, x + t * pair.blocks, ahead,
                                         tokens <= kMatmulTokens && streams_past_caches(),
                                         out + t * kPairRows);
      epilogue.finish(t, count.value);
    });
  }
  // Unpacked weights stay in L1 while all the tokens pass.
  constexpr int64_t kMostBlocks = kPanelBytes / sizeof(Unpacked<Bits, Block>);
  Unpacked<Bits, Block> panel[kMostBlocks];
  const int64_t length = ceil_div(pair.blocks, ceil_div(pair.blocks, kMostBlocks));
  for (int64_t first = 0; first < pair.blocks; first += length) {
    const int64_t blocks = lesser(length, pair.blocks - first);
    const bool last = first + blocks == pair.blocks;
    const TilePair& ahead = last ? next : pair;
    const int64_t ahead_block = last ? 0 : first + blocks;
    for (int64_t i = 0; i < blocks; ++i) {
#pragma GCC unroll 16
      for (int v = 0; v < kPairVecs; ++v) {
#pragma GCC unroll 16
        for (int step = 0; step < Dot<Bits, Block>::kSteps; step += 2) {
          Ints even = pair.weights<Bits, Block>(first + i, step, v);
          Ints odd = pair.weights<Bits, Block>(first + i, step + 1, v);
          ManyTokens::arrange(even, odd);
          panel[i].weights[step][v] = even;
          panel[i].weights[step + 1][v] = odd;
        }
        panel[i].scales[v] = pair.scale(first + i, v);
      }
      for (const Half* scales : ahead.scales) {
        prefetch(scales, (ahead_block + i) * kTileRows * sizeof(Half));
      }
    }
    Lookahead lookahead{{}, static_cast<uintptr_t>(ceil_div(Bits * 64 * kMatmulTokens, tokens))};
    for (int tile = 0; tile < kStreams; ++tile) {
      lookahead.codes[tile] =
          reinterpret_cast<uintptr_t>(ahead.codes[tile] + ahead_block * Bits * 64);
    }
    in_groups<kMatmulTokens>(tokens, [&](auto count, int64_t t) {
      if (last) epilogue.prefetch_rows(t, count.value);
      multiply_unpacked<Bits, count.value>(panel, blocks, x + t * pair.blocks + first, pair.blocks,
                                           first > 0, out + t * kPairRows, lookahead);
      if (last) epilogue.finish(t, count.value);
    });
  }
}

// Runs the 8-bit multiply instructions on registers alone, and returns their multiply-adds.
int64_t multiply_at_peak(int64_t rounds) {
  using Op = Dot<4, Int8Block>;
  constexpr int kChains = 12;
  volatile int32_t unknown = 1;  // so that the compiler can work nothing out
  Int8Block x{};
  x.values[0] = static_cast<int8_t>(unknown);
  auto inputs = Op::inputs(x, 0);
  Ints sums[kChains], w = Ints{} + unknown;
  for (Ints& chain : sums) chain = Ints{} + unknown;
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 16
    for (Ints& chain : sums) {
      conceal(w);
      chain = ManyTokens::at_peak(chain, w, inputs);
    }
  }
  for (const Ints& chain : sums) unknown = chain[0];
  return rounds * kChains * kLanes * 4 * ManyTokens::kTokensAtOnce;
}
