// Writes each token's key and value into its entry, position % capacity. Each head may first pass
// an RMS norm, and a key's is then rotated.
#include "cpu/ops.h"

namespace edgellm {
namespace {

struct StoreKv : Kernel {
  using Op = schema::StoreKv;
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t key_offset, value_offset;
  float epsilon;

  explicit StoreKv(const Attributes& attributes)
      : key_offset(attributes[Op::key_offset]),
        value_offset(attributes[Op::value_offset]),
        epsilon(attributes[Op::epsilon]) {}

  void run(const Context& context) const override {
    const Tensor old_keys = context.input(Op::keys), old_values = context.input(Op::values);
    const Cache cache(old_keys, old_values);
    const Tokens tokens(context.input(Op::slots), context.input(Op::positions),
                        context.input(Op::cos), context.input(Op::sin), cache);
    const int64_t size = cache.head_size, width = cache.heads * size;
    const Rows k = checked_columns(context.input(Op::k), tokens.count, key_offset, width);
    const Rows v = checked_columns(context.input(Op::v), tokens.count, value_offset, width);
    const Norm key_norm = checked_norm(context.input(Op::k_norm), size, epsilon);
    const Norm value_norm = checked_norm(context.input(Op::v_norm), size, epsilon);
    char* keys = static_cast<char*>(next_state(context, 0, old_keys, cache.value_bytes));
    char* values = static_cast<char*>(next_state(context, 1, old_values, cache.value_bytes));

    context.parallel_ranges(tokens.count, 32, [&](int64_t begin, int64_t end) {
      float* prepared = scratch<StoreKv>(size);
      for (int64_t token = begin; token < end; ++token) {
        const int64_t entry = tokens.position[token] % cache.capacity;
        for (int64_t head = 0; head < cache.heads; ++head) {
          const int64_t offset = cache.byte_offset(tokens.slot[token], head, entry);
          kernels.prepare_head(k.data + token * k.stride + head * size, size, key_norm,
                               tokens.rotation, token, 1, prepared);
          kernels.write_entry(prepared, size, cache.type, keys + offset);
          kernels.prepare_head(v.data + token * v.stride + head * size, size, value_norm, {}, token,
                               1, prepared);
          kernels.write_entry(prepared, size, cache.type, values + offset);
        }
      }
    });
  }
};

}  // namespace

const OpDefinition kStoreKv = define<StoreKv>();

}  // namespace edgellm
