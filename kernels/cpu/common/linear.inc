// Matmuls in every weight format, a pair of tiles at a time, and what follows them.

// Calls body(Count<bits>(), a null pointer to the type of block that the weight meets).
template <class Body>
inline void with_operands(const Matrix& weight, Body body) {
  Int8Block* bytes = nullptr;
  if (weight.format == Format::Int4) return body(Count<4>(), bytes);
  if (weight.format == Format::Int5) return body(Count<5>(), bytes);
  if (weight.coarse) return body(Count<8>(), bytes);
  body(Count<8>(), static_cast<Int16Block*>(nullptr));
}

void quantize_activations(const float* x, const Matrix& weight, void* quantized) {
  with_operands(weight, [&](auto bits, auto* blocks) {
    blocks = static_cast<decltype(blocks)>(quantized);
    int64_t left = weight.columns;
    for (; left >= 4 * kBlock; left -= 4 * kBlock, x += 4 * kBlock, blocks += 4) {
      quantize_blocks<bits.value, 4>(x, blocks);
    }
    for (; left > 0; left -= kBlock, x += kBlock) {
      float padded[kBlock];
      for (int i = 0; i < kBlock; i += kLanes)
        store(padded + i, load(x + lesser(i, left), left - i));
      quantize_blocks<bits.value, 1>(padded, blocks++);
    }
  });
}

template <int Tokens, int Outputs, class T>
inline void dot_products(const T* weight, const float* x, int64_t size, float* out) {
  Vec sums[Tokens][Outputs] = {};
  auto step = [&](int64_t i, int64_t available) __attribute__((always_inline)) {
    Vec inputs[Tokens];
    for (int t = 0; t < Tokens; ++t) inputs[t] = load(x + t * size + i, available);
    for (int o = 0; o < Outputs; ++o) {
      const Vec w = load(weight + o * size + i, available);
      for (int t = 0; t < Tokens; ++t) sums[t][o] = mul_add(inputs[t], w, sums[t][o]);
    }
  };
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) step(i, kLanes);
  if (i < size) step(i, size - i);
  for (int t = 0; t < Tokens; ++t) {
    for (int o = 0; o < Outputs; ++o) out[t * kPairRows + o] = sum(sums[t][o]);
  }
}

template <class T>
void multiply_floats(const MatmulArgs& args, int64_t tile, Range tokens, float* out) {
  constexpr int kTokens = kRegisters / 6 > 3 ? kRegisters / 6 : 3;
  const int64_t size = args.weight.columns;
  const T* weight = static_cast<const T*>(args.weight.data) + tile * kTileRows * size;
  const float* x = static_cast<const float*>(args.x) + tokens.begin * size;
  in_groups<4>(lesser(kTileRows, args.weight.rows - tile * kTileRows), [&](auto rows, int64_t row) {
    in_groups<kTokens>(tokens.end - tokens.begin, [&](auto count, int64_t token) {
      dot_products<count.value, decltype(rows)::value>(weight + row * size, x + token * size, size,
                                                       out + token * kPairRows + row);
    });
  });
}

// The two tiles of a pair. A gated weight pairs a gate's tile with its other half's. Any other
// pairs distant tiles for a few tokens, which wait on memory, and neighbours for many. A tile that
// is left over is paired with itself.
struct Pairing {
  int64_t first, second;

  Pairing(const MatmulArgs& args, int64_t pair) : first(pair), second(pair + pair_count(args)) {
    if (args.gate != Gate::None) return;
    if (args.tokens > kFewTokens) first = 2 * pair, second = first + 1;
    if (second * kTileRows >= args.width) second = first;
  }

  TilePair of(const Matrix& weight) const {
    const int64_t blocks = ceil_div(weight.columns, kBlock);
    const int64_t bytes = blocks * bits_of(weight.format) * 64, scales = blocks * kTileRows;
    const uint8_t* codes = static_cast<const uint8_t*>(weight.data);
    return {{codes + first * bytes, codes + second * bytes},
            {weight.scales + first * scales, weight.scales + second * scales},
            blocks};
  }
};

// From the sums of a pair of tiles to their outputs. Tokens are counted from `first_token`.
struct Epilogue {
  const MatmulArgs& args;
  Pairing tiles;
  int64_t first_token;
  const float* sums;

  bool two_outputs() const { return tiles.second != tiles.first && args.gate == Gate::None; }

  // Rows lie far apart, so the CPU does not foresee them.
  [[gnu::always_inline]] void prefetch_rows(int64_t token, int64_t count) const {
    const int64_t row = args.width * sizeof(float), start = (first_token + token) * row;
    const int64_t first = tiles.first * 64, second = two_outputs() ? tiles.second * 64 : first;
    const float* residual = args.residual ? args.residual : args.y;
    for (int64_t at = start; at < start + count * row; at += row) {
      prefetch(args.y, at + first), prefetch(args.y, at + second);
      prefetch(residual, at + first), prefetch(residual, at + second);
    }
  }

  [[gnu::noinline]] void finish(int64_t token, int64_t count) const {
    const float* token_sums = sums + token * kPairRows;
    finish_tile(tiles.first, first_token + token, count, token_sums);
    if (two_outputs())
      finish_tile(tiles.second, first_token + token, count, token_sums + kTileRows);
  }

  // A gate's other half follows it in each token's sums.
  [[gnu::always_inline]] void finish_tile(int64_t tile, int64_t first, int64_t count,
                                          const float* token_sums) const {
    const MatmulArgs p = args;  // a copy, which the stores to y cannot change
    const bool gated = p.gate != Gate::None;
    for (int64_t i = 0; i < kTileRows && tile * kTileRows + i < p.width; i += kLanes) {
      const int64_t column = tile * kTileRows + i, left = p.width - column;
      const Vec bias = p.bias ? load(p.bias + column, left) : Vec{};
      const Vec up_bias = p.bias && gated ? load(p.bias + p.width + column) : Vec{};
      for (int64_t t = 0, at = first * p.width + column; t < count; ++t, at += p.width) {
        Vec y = load(token_sums + t * kPairRows + i) + bias;
        if (gated)
          y = activate(p.gate, y) * (load(token_sums + t * kPairRows + kTileRows + i) + up_bias);
        y = activate(p.activation, y) * p.scale;
        if (p.factor.data) y *= load(p.factor.data + (first + t) * p.factor.stride + column, left);
        if (p.residual) y += load(p.residual + at, left);
        store(p.y + at, y, left);
      }
    }
  }
};

void multiply(const MatmulArgs& args, Range tokens, Range pairs, float* sums) {
  const Matrix& weight = args.weight;
  const int64_t count = tokens.end - tokens.begin;
  for (int64_t pair = pairs.begin; pair < pairs.end; ++pair) {
    const Pairing tiles(args, pair);
    const Epilogue epilogue{args, tiles, tokens.begin, sums};
    if (weight.scales) {
      const TilePair current = tiles.of(weight);
      const TilePair next = Pairing(args, lesser(pair + 1, pair_count(args) - 1)).of(weight);
      with_operands(weight, [&](auto bits, const auto* x) {
        x = static_cast<decltype(x)>(args.x) + tokens.begin * current.blocks;
        // Nothing has asked for the start of a task's weights.
        for (uintptr_t at = 0; pair == pairs.begin && at < kPrefetchBytes; at += bits.value * 64) {
          current.prefetch_block<bits.value, false>(0, at);
        }
        multiply_pair<bits.value>(current, next, x, count, sums, epilogue);
      });
      continue;
    }
    auto* floats = weight.format == Format::Fp32 ? multiply_floats<float> : multiply_floats<Half>;
    floats(args, tiles.first, tokens, sums);
    if (tiles.second != tiles.first) floats(args, tiles.second, tokens, sums + kTileRows);
    epilogue.finish(0, count);
  }
}
