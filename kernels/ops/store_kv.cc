// Writes each token's key and value into its cell, position % capacity. Each head may first pass
// an RMS norm, and a key's is then rotated.
#include "ops/operands.h"
#include "ops/ops.h"

namespace edgellm {
namespace {

struct StoreKv : Kernel {
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t key_offset, value_offset;
  float epsilon;

  explicit StoreKv(const Attributes& attributes)
      : key_offset(attributes.size("key_offset")),
        value_offset(attributes.size("value_offset")),
        epsilon(attributes.real_or("epsilon", 0)) {}

  void run(const Context& context) const override {
    const Tensor old_keys = context.input(2), old_values = context.input(3);
    const Cache cache(old_keys, old_values);
    const Tokens tokens(context.input(4), context.input(5), context.input(6), context.input(7),
                        cache);
    const int64_t size = cache.head_size, width = cache.heads * size;
    const cpu::Rows k = checked_columns(context.input(0), tokens.count, key_offset, width);
    const cpu::Rows v = checked_columns(context.input(1), tokens.count, value_offset, width);
    const cpu::Norm key_norm = checked_norm(context.input(8), size, epsilon);
    const cpu::Norm value_norm = checked_norm(context.input(9), size, epsilon);
    char* keys = static_cast<char*>(next_state(context, 0, old_keys, cache.value_bytes));
    char* values = static_cast<char*>(next_state(context, 1, old_values, cache.value_bytes));

    context.parallel_ranges(tokens.count, 32, [&](int64_t begin, int64_t end) {
      float* prepared = scratch<StoreKv>(size);
      for (int64_t token = begin; token < end; ++token) {
        const int64_t cell = tokens.position[token] % cache.capacity;
        for (int64_t head = 0; head < cache.heads; ++head) {
          const int64_t offset = cache.byte_offset(tokens.slot[token], head, cell);
          kernels.prepare_head(k.data + token * k.stride + head * size, size, key_norm,
                               tokens.rotation, token, 1, prepared);
          kernels.write_cell(prepared, size, cache.type, keys + offset);
          kernels.prepare_head(v.data + token * v.stride + head * size, size, value_norm, {}, token,
                               1, prepared);
          kernels.write_cell(prepared, size, cache.type, values + offset);
        }
      }
    });
  }
};

OpDefinition define(const char* name, Type cache) {
  return {name,
          {Type::Float, Type::Float, cache, cache, Type::Int64, Type::Int64, Type::Float,
           Type::Float, Type::Float, Type::Float},
          6,
          {cache, cache},
          create_kernel<StoreKv>};
}

}  // namespace

// ONNX Runtime cannot infer output types from two inputs of open type, so each type has a name.
const OpDefinition kStoreKv = define("StoreKv", Type::Float);
const OpDefinition kStoreKvHalf = define("StoreKvHalf", Type::Half);
const OpDefinition kStoreKvInt8 = define("StoreKvInt8", Type::Int8);

}  // namespace edgellm
