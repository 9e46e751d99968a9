// Matrix products, a tile of 16 outputs at a time. For the integer formats, the instruction
// set supplies round_block, multiply_tile (many tokens) and multiply_tiles (one token, kStreams).

template <class Block>
void round_blocks(const float* x, int64_t size, Block* blocks) {
  for (; size >= kBlock; size -= kBlock, x += kBlock) round_block(x, *blocks++);
  if (size <= 0) return;
  float padded[kBlock] = {};
  __builtin_memcpy(padded, x, size * sizeof(float));
  round_block(padded, *blocks);
}

void round_activations(const float* x, const Matrix& weight, void* blocks) {
  const int64_t size = weight.columns;
  if (weight.coarse) return round_blocks(x, size, static_cast<Int7Block*>(blocks));
  if (weight.format == Format::Int8) return round_blocks(x, size, static_cast<Int16Block*>(blocks));
  Int8Block* rounded = static_cast<Int8Block*>(blocks);
  round_blocks(x, size, rounded);
  for (int64_t i = 0; weight.format == Format::Int5 && i < ceil_div(size, kBlock); ++i) {
    for (int16_t& lane : rounded[i].zero_point) lane = static_cast<int16_t>(2 * lane);
  }
}

template <int Tokens, int Outputs, class T>
inline void dot_products(const T* weight, const float* x, int64_t size, float* out) {
  Vec sums[Tokens][Outputs] = {};
  auto step = [&](int64_t i, int64_t available) __attribute__((always_inline)) {
    Vec inputs[Tokens];
    for (int t = 0; t < Tokens; ++t) inputs[t] = load(x + t * size + i, available);
    for (int o = 0; o < Outputs; ++o) {
      const Vec w = load(weight + o * size + i, available);
      for (int t = 0; t < Tokens; ++t) sums[t][o] += inputs[t] * w;
    }
  };
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) step(i, kLanes);
  if (i < size) step(i, size - i);
  for (int t = 0; t < Tokens; ++t) {
    for (int o = 0; o < Outputs; ++o) out[t * kTileRows + o] = sum(sums[t][o]);
  }
}

template <class T>
void multiply_floats(const Product& product, int64_t tile, Range tokens, float* out) {
  const int64_t size = product.weight.columns;
  const T* weight = static_cast<const T*>(product.weight.data) + tile * kTileRows * size;
  const float* x = static_cast<const float*>(product.x) + tokens.begin * size;
  in_groups<4>(lesser(kTileRows, product.weight.rows - tile * kTileRows),
               [&](auto rows, int64_t row) {
                 in_groups<3>(tokens.end - tokens.begin, [&](auto count, int64_t token) {
                   dot_products<count.value, decltype(rows)::value>(
                       weight + row * size, x + token * size, size, out + token * kTileRows + row);
                 });
               });
}

inline Tile tile_of(const Matrix& weight, int64_t index) {
  const int64_t blocks = ceil_div(weight.columns, kBlock);
  const int64_t block_bytes = kTileRows * kBlock * bits_of(weight.format) / 8;
  return {static_cast<const uint8_t*>(weight.data) + index * blocks * block_bytes,
          weight.scales + index * blocks * kTileRows, blocks};
}

template <int Bits, class Block>
void multiply_integers(const Product& product, int64_t index, Range tokens, float* out,
                       float* scratch) {
  const Tile tile = tile_of(product.weight, index);
  multiply_tile<Bits>(tile, static_cast<const Block*>(product.x) + tokens.begin * tile.blocks,
                      tokens.end - tokens.begin, out, scratch);
}

// Writes [tokens][16] sums to `out`.
void sum_tile(const Product& product, int64_t tile, Range tokens, float* out, float* scratch) {
  switch (product.weight.format) {
    case Format::Fp32:
      return multiply_floats<float>(product, tile, tokens, out);
    case Format::Fp16:
      return multiply_floats<Half>(product, tile, tokens, out);
    case Format::Int8:
      if (product.weight.coarse) {
        return multiply_integers<8, Int7Block>(product, tile, tokens, out, scratch);
      }
      return multiply_integers<8, Int16Block>(product, tile, tokens, out, scratch);
    case Format::Int5:
      return multiply_integers<5, Int8Block>(product, tile, tokens, out, scratch);
    case Format::Int4:
      return multiply_integers<4, Int8Block>(product, tile, tokens, out, scratch);
  }
}

// From one token's sums to its 16 outputs. `up` is the second half's sums, in a gated product.
[[gnu::always_inline]] inline void finish(const Product& product, int64_t token, int64_t tile,
                                          const float* sums, const float* up) {
  const int64_t width = product.width, first = tile * kTileRows;
  for (int64_t i = 0; i < lesser(kTileRows, width - first); i += kLanes) {
    const int64_t left = width - first - i, at = token * width + first + i;
    Vec y = load(sums + i);
    if (product.bias) y += load(product.bias + first + i, left);
    if (product.gate != Gate::None) {
      const Vec bias = product.bias ? load(product.bias + width + first + i) : Vec{};
      y = activate(product.gate, y) * (load(up + i) + bias);
    }
    y = activate(product.activation, y);
    if (product.residual) y += load(product.residual + at, left);
    store(product.y + at, y, left);
  }
}

void multiply(const Product& product, Range tokens, Range tiles, float* scratch) {
  const int64_t count = tokens.end - tokens.begin;
  float *sums = scratch, *up = sums + count * kTileRows;
  scratch = up + count * kTileRows;
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    sum_tile(product, tile, tokens, sums, scratch);
    if (product.gate != Gate::None) {
      sum_tile(product, tile + product.width / kTileRows, tokens, up, scratch);
    }
    // A copy, which the stores to y cannot change, so its options are tested only once.
    const Product own = product;
    for (int64_t i = 0; i < count; ++i) {
      finish(own, tokens.begin + i, tile, sums + i * kTileRows, up + i * kTileRows);
    }
  }
}

void multiply_streams(const Product& product, Range steps) {
  const int64_t outputs = ceil_div(product.width, kTileRows), length = tiles_per_stream(product);
  const int runs = product.gate == Gate::None ? kStreams : kStreams / 2;
  for (int64_t step = steps.begin; step < steps.end; ++step) {
    Tile tiles[kStreams];
    for (int stream = 0; stream < kStreams; ++stream) {
      // A run that has ended repeats the first, which costs no read from memory.
      const int64_t index = step + stream % runs * length;
      tiles[stream] =
          tile_of(product.weight, (index < outputs ? index : step) + stream / runs * outputs);
    }
    float sums[kStreams][kTileRows];
    if (product.weight.format == Format::Int4) {
      multiply_tiles<4>(tiles, static_cast<const Int8Block*>(product.x), sums);
    } else if (product.weight.format == Format::Int5) {
      multiply_tiles<5>(tiles, static_cast<const Int8Block*>(product.x), sums);
    } else if (product.weight.coarse) {
      multiply_tiles<8>(tiles, static_cast<const Int7Block*>(product.x), sums);
    } else {
      multiply_tiles<8>(tiles, static_cast<const Int16Block*>(product.x), sums);
    }
    for (int run = 0; run < runs && step + run * length < outputs; ++run) {
      finish(product, 0, step + run * length, sums[run], sums[(run + runs) % kStreams]);
    }
  }
}
