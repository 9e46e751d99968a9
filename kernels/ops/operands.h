// Checked views of the inputs that several ops share.
#pragma once

#include "ops/args.h"
#include "ops/schemas.h"
#include "ort/node.h"

namespace edgellm {

Matrix checked_matrix(const Tensor& weight, const Tensor& scales, int64_t rows, int64_t columns);

// Keys and values of one layer, both [slots, heads, capacity, entry_size].
struct Cache {
  Cache(const Tensor& keys, const Tensor& values);
  int64_t slots, heads, capacity, entry_size, head_size, value_bytes;
  EntryType type;

  int64_t byte_offset(int64_t slot, int64_t head, int64_t entry) const {
    return ((slot * heads + head) * capacity + entry) * entry_size * value_bytes;
  }
};

// Where each token of a step belongs.
struct TokenPositions {
  TokenPositions(const Tensor& slots, const Tensor& positions, int64_t slot_count);
  int64_t count;
  const int64_t *slot, *position;
};

// The same, with the angles that rotate it, if any.
struct Tokens : TokenPositions {
  Tokens(const Tensor& slots, const Tensor& positions, const Tensor& cos, const Tensor& sin,
         const Cache& cache);
  Rotation rotation;
};

// `width` columns of the matrix `x`, from `offset`: an op reads its part of a fused projection.
Rows checked_columns(const Tensor& x, int64_t rows, int64_t offset, int64_t width);

Norm checked_norm(const Tensor& weight, int64_t size, float epsilon);
Gate checked_gate(int64_t attribute);

// The output that follows `state`, holding its values. The runtime binds one buffer as both, and
// any other caller gets a copy.
void* next_state(const Context& context, size_t output, const Tensor& state, int64_t value_bytes);

// Memory that lasts until this thread next asks with the same Tag. It never shrinks, so a
// decode step allocates nothing.
template <class Tag, class T = float>
T* scratch(int64_t count) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  const size_t needed = count * sizeof(T) / sizeof(Line) + 1;
  if (lines.size() < needed) lines.resize(needed);
  return reinterpret_cast<T*>(lines.data());
}

}  // namespace edgellm
