// y = the sum over each token's experts of routing weight * down(activation(up(rms_norm(x)))),
// plus a residual. A token with one of its choices is a pair. Pairs are sorted by expert, so
// each routed expert's weights are read once, and the others' never.
#include <cstring>

#include "cpu/ops.h"
#include "cpu/matmul.h"
#include "ops/checks.h"

namespace edgellm {
namespace {

constexpr int64_t kRowsPerTask = 16;

// One expert's rows of a matrix that stacks them all. Each starts on a tile.
Matrix part_of(const Matrix& all, int64_t expert, int64_t rows) {
  const int64_t first = expert * rows, blocks = ceil_div(all.columns, kBlock);
  const int64_t row_bytes = (all.scales ? blocks * kBlock : all.columns) * bits_of(all.format) / 8;
  return {all.format, rows, all.columns, static_cast<const char*>(all.data) + first * row_bytes,
          all.scales ? all.scales + first * blocks : nullptr};
}

struct Sorted {
  int64_t *starts, *rows;  // each expert's first row, and each pair's row

  // A pair whose routing weight is zero has no row.
  Sorted(const int64_t* expert_ids, const float* routing_weights, int64_t pairs, int64_t experts)
      : starts(scratch<Sorted, int64_t>(experts + 1 + pairs)), rows(starts + experts + 1) {
    std::fill_n(starts, experts + 1, 0);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      require(expert_ids[pair] >= 0 && expert_ids[pair] < experts, "an expert id is out of range");
      rows[pair] = routing_weights[pair] == 0 ? -1 : starts[expert_ids[pair] + 1]++;
    }
    for (int64_t expert = 0; expert < experts; ++expert) starts[expert + 1] += starts[expert];
    for (int64_t pair = 0; pair < pairs; ++pair) {
      if (rows[pair] >= 0) rows[pair] += starts[expert_ids[pair]];
    }
  }
};

struct Experts : ExpertsNode {
  const cpu::Kernels& kernels = cpu::select_kernels();
  float limit;  // if not 0, gates are clamped from above and the other half from both sides

  explicit Experts(const Attributes& attributes)
      : ExpertsNode(attributes), limit(attributes[Op::limit]) {}

  void gate_within_limit(const MoeArgs& moe, int64_t width, float* row) const {
    for (int64_t i = 0; i < moe.inner; ++i) row[i] = std::min(row[i], limit);
    kernels.activate_all(moe.activation, row, moe.inner);
    for (int64_t i = 0; i < moe.inner; ++i) row[i] *= std::clamp(row[width + i], -limit, limit);
  }

  void multiply(const Context& context, const Sorted& sorted, int64_t count, const Matrix& all,
                const char* x, Gate gate, int64_t width, float* y) const {
    cpu::MatmulArgs* matmuls = scratch<Experts, cpu::MatmulArgs>(count);
    int64_t used = 0;
    for (int64_t expert = 0; expert < count; ++expert) {
      const int64_t row = sorted.starts[expert], tokens = sorted.starts[expert + 1] - row;
      if (!tokens) continue;
      matmuls[used++] = {part_of(all, expert, all.rows / count),
                         x + row * prepared_bytes(all),
                         tokens,
                         width,
                         y + row * width,
                         gate};
    }
    if (used) multiply_all(context, kernels, matmuls, used);
  }

  void run(const Context& context) const override {
    const MoeArgs moe = checked(context);
    const Matrix &up = moe.up, &down = moe.down;
    const int64_t tokens = moe.tokens, hidden = moe.hidden, top = moe.top;
    const int64_t width = round_up(moe.inner, kTileRows), pairs = tokens * top;
    const Sorted sorted(moe.expert_ids, moe.routing_weights, pairs, moe.count);
    const bool limited = moe.gated && limit > 0;
    const int64_t used = sorted.starts[moe.count], stride = limited ? 2 * width : width;

    const int64_t up_bytes = prepared_bytes(up), down_bytes = prepared_bytes(down);
    char* inputs = scratch<struct Inputs, char>(used * std::max(up_bytes, down_bytes));
    float* outputs = scratch<struct Outputs>(used * std::max(stride, hidden));
    context.parallel_ranges(tokens, kRowsPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        const int64_t* rows = sorted.rows + token * top;
        char* first = nullptr;
        for (int64_t k = 0; k < top; ++k) {
          if (rows[k] < 0) continue;
          char* prepared = inputs + rows[k] * up_bytes;
          if (first) {
            std::memcpy(prepared, first, up_bytes);
          } else {
            prepare_row(kernels, moe.x + token * hidden, {moe.norm, moe.epsilon}, up,
                        first = prepared);
          }
        }
      }
    });
    multiply(context, sorted, moe.count, up, inputs,
             moe.gated && !limited ? moe.activation : Gate::None, stride, outputs);

    context.parallel_ranges(used, kRowsPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        if (limited) gate_within_limit(moe, width, outputs + row * stride);
        if (!moe.gated) {
          kernels.activate_all(moe.activation, outputs + row * stride, moe.inner);
        }
        prepare_row(kernels, outputs + row * stride, {}, down, inputs + row * down_bytes);
      }
    });
    multiply(context, sorted, moe.count, down, inputs, Gate::None, hidden, outputs);

    context.parallel_ranges(tokens, kRowsPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        float* sum = moe.y + token * hidden;
        std::fill_n(sum, hidden, 0.0f);
        for (int64_t pair = token * top; pair < (token + 1) * top; ++pair) {
          if (sorted.rows[pair] < 0) continue;
          kernels.add_scaled(outputs + sorted.rows[pair] * hidden, moe.routing_weights[pair],
                             hidden, sum);
        }
        if (moe.residual) kernels.add_scaled(moe.residual + token * hidden, 1, hidden, sum);
      }
    });
  }
};

}  // namespace

const OpDefinition kExperts = define<Experts>();

}  // namespace edgellm
