#include "ops/operands.h"

namespace edgellm {

Matrix checked_matrix(const Tensor& weight, const Tensor& scales, int64_t rows, int64_t columns) {
  require(rows > 0 && columns > 0, "a weight is empty");
  if (weight.type == Type::Float || weight.type == Type::Half) {
    require(weight.has_shape({rows, columns}), "a float weight has the wrong shape");
    return {weight.type == Type::Half ? Format::Fp16 : Format::Fp32, rows, columns, weight.data,
            nullptr};
  }
  const int64_t tiles = ceil_div(rows, kTileRows);
  const int64_t blocks = ceil_div(columns, kBlock);
  const int64_t bits = weight.shape[2];
  require(weight.type == Type::Uint8 && (bits == 4 || bits == 5 || bits == 8) &&
              weight.has_shape({tiles, blocks, bits, kTileRows, 4}),
          "a quantized weight has the wrong type or shape");
  require(scales.has_shape({tiles, blocks, kTileRows}), "scales do not match their weight");
  return {static_cast<Format>(bits), rows, columns, weight.data, scales.as<Half>()};
}

Cache::Cache(const Tensor& keys, const Tensor& values)
    : slots(keys.shape[0]),
      heads(keys.shape[1]),
      capacity(keys.shape[2]),
      entry_size(keys.shape[3]) {
  require(keys.rank == 4 && values.has_shape({slots, heads, capacity, entry_size}) && slots > 0 &&
              heads > 0 && capacity > 0,
          "keys and values must both be [slots, heads, capacity, entry size]");
  const bool half = keys.type == Type::Half, int8 = keys.type == Type::Int8;
  require(keys.type == values.type && (half || int8 || keys.type == Type::Float),
          "keys and values must both be float32, float16 or int8");
  type = int8 ? EntryType::Int8 : half ? EntryType::Fp16 : EntryType::Fp32;
  value_bytes = edgellm::value_bytes(type);
  head_size = entry_size - (int8 ? ceil_div(entry_size, kBlock + 1) : 0);
  require(head_size > 0 && edgellm::entry_size(type, head_size) == entry_size,
          "no head fits this cache entry");
}

TokenPositions::TokenPositions(const Tensor& slots, const Tensor& positions, int64_t slot_count)
    : count(slots.shape[0]), slot(slots.as<int64_t>()), position(positions.as<int64_t>()) {
  require(slots.rank == 1 && positions.has_shape({count}), "each token needs a slot and position");
  for (int64_t token = 0; kProvider.host_memory && token < count; ++token) {
    require(slot[token] >= 0 && slot[token] < slot_count, "a slot is out of range");
    require(position[token] >= 0 && position[token] <= INT32_MAX, "a position is out of range");
  }
}

Tokens::Tokens(const Tensor& slots, const Tensor& positions, const Tensor& cos, const Tensor& sin,
               const Cache& cache)
    : TokenPositions(slots, positions, cache.slots),
      rotation{cos.as<float>(), sin.as<float>(), cos.shape[1]} {
  if (!cos && !sin) return;
  require(cos.has_shape({count, rotation.pairs}) && sin.has_shape({count, rotation.pairs}) &&
              rotation.pairs <= cache.head_size / 2,
          "cos and sin must be [tokens, at most half a head]");
}

Rows checked_columns(const Tensor& x, int64_t rows, int64_t offset, int64_t width) {
  require(x.rank == 2 && x.shape[0] == rows && offset + width <= x.shape[1],
          "a projection has the wrong shape");
  return {rows ? x.as<float>() + offset : nullptr, x.shape[1]};
}

Norm checked_norm(const Tensor& weight, int64_t size, float epsilon) {
  require(!weight || weight.has_shape({size}), "a norm's weight has the wrong shape");
  return {weight.as<float>(), epsilon};
}

Gate checked_gate(int64_t attribute) {
  require(attribute <= static_cast<int64_t>(Gate::Gelu), "unknown activation");
  return static_cast<Gate>(attribute);
}

void* next_state(const Context& context, size_t output, const Tensor& state, int64_t value_bytes) {
  void* next = context.output(output, state.shape, state.rank);
  int64_t bytes = value_bytes;
  for (size_t axis = 0; axis < state.rank; ++axis) bytes *= state.shape[axis];
  if (next != state.data) kProvider.copy(context, next, state.data, bytes);
  return next;
}

}  // namespace edgellm
