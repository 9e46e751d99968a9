// Attention on the session's threads, wherever its keys and values lie.
#pragma once

#include "cpu/common/kernels.h"
#include "ort/node.h"

namespace edgellm {

struct Queries {
  int64_t tokens, heads, kv_heads, size, window;
  const int64_t* sequence;  // tokens with equal entries read the same keys
  const int64_t* last;      // the last key that each token sees
};

using HeadOf = std::function<cpu::HeadGroup(int64_t sequence, int64_t kv_head)>;

void attend_all(const Context& context, const cpu::Kernels& kernels, const Queries& queries,
                const HeadOf& head_of, float* y);

// Biases are [rows, heads * buckets], and the queries' may be one row that all share.
cpu::RelativeBias checked_bias(const Tensor& buckets, const Tensor& query_bias,
                               const Tensor& key_bias, const Queries& queries,
                               const int64_t* query_positions);

// The part of `all` for the query heads from `head`, and the keys from `key`.
cpu::RelativeBias part_of(cpu::RelativeBias all, int64_t head, int64_t key);

}  // namespace edgellm
