// Matrix products, a tile of 16 outputs at a time. The instruction set supplies round_block and
// multiply_tile for the two integer formats.

template <class Block>
void round_blocks(const float* x, int64_t size, Block* blocks) {
  for (; size >= kBlock; size -= kBlock, x += kBlock) round_block(x, *blocks++);
  if (size <= 0) return;
  float padded[kBlock] = {};
  __builtin_memcpy(padded, x, size * sizeof(float));
  round_block(padded, *blocks);
}

void round_activations(const float* x, int64_t size, Format weights, void* blocks) {
  if (weights == Format::Int4) return round_blocks(x, size, static_cast<Int8Block*>(blocks));
  round_blocks(x, size, static_cast<Int16Block*>(blocks));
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

template <class Block>
void multiply_integers(const Product& product, int64_t tile, Range tokens, float* out,
                       float* scratch) {
  const Matrix& weight = product.weight;
  const int64_t blocks = ceil_div(weight.columns, kBlock);
  const int64_t block_bytes = kTileRows * kBlock / (weight.format == Format::Int4 ? 2 : 1);
  multiply_tile(static_cast<const uint8_t*>(weight.data) + tile * blocks * block_bytes,
                weight.scales + tile * blocks * kTileRows, blocks,
                static_cast<const Block*>(product.x) + tokens.begin * blocks,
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
      return multiply_integers<Int16Block>(product, tile, tokens, out, scratch);
    case Format::Int4:
      return multiply_integers<Int8Block>(product, tile, tokens, out, scratch);
  }
}

void multiply(const Product& product, Range tokens, Range tiles, float* scratch) {
  const int64_t count = tokens.end - tokens.begin, width = product.width;
  const bool gated = product.gate != Gate::None;
  float *sums = scratch, *second_half = sums + count * kTileRows;
  scratch = second_half + count * kTileRows;

  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    const int64_t first = tile * kTileRows, columns = lesser(kTileRows, width - first);
    sum_tile(product, tile, tokens, sums, scratch);
    if (gated) sum_tile(product, tile + width / kTileRows, tokens, second_half, scratch);

    for (int64_t token = 0; token < count; ++token) {
      for (int64_t i = 0; i < columns; i += kLanes) {
        const int64_t left = columns - i, at = (tokens.begin + token) * width + first + i;
        Vec y = load(sums + token * kTileRows + i);
        if (product.bias) y += load(product.bias + first + i, left);
        if (gated) {
          Vec up = load(second_half + token * kTileRows + i);
          if (product.bias) up += load(product.bias + width + first + i);
          y = activate(product.gate, y) * up;
        }
        if (product.residual) y += load(product.residual + at, left);
        store(product.y + at, y, left);
      }
    }
  }
}
