// y = gate(rms_norm(x) W^T + bias) + residual, where all but the product is optional.
#include "ops/operands.h"
#include "ops/ops.h"

namespace edgellm {
namespace {

using cpu::ceil_div;
using cpu::Format;

// Tokens whose activations stay in L2 while the tiles of a weight pass over them.
constexpr int64_t kTokensPerTask = 128;
// Large enough to hide the cost of claiming a task, small enough that threads end together.
constexpr int64_t kWeightsPerTask = 56 * 1024;

struct Linear : Kernel {
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t outputs;
  cpu::Gate gate;
  float epsilon;

  explicit Linear(const Attributes& attributes)
      : outputs(attributes.size("outputs")),
        gate(static_cast<cpu::Gate>(attributes.size("gate"))),
        epsilon(attributes.real("epsilon")) {
    require(gate <= cpu::Gate::GeluTanh, "unknown gate");
    require(gate == cpu::Gate::None || outputs % (2 * cpu::kTileRows) == 0,
            "each half of a gated weight must fill whole tiles");
  }

  // Each token's activations in the form that `weight` is multiplied with.
  const void* prepare(const Context& context, const Tensor& x, const float* norm,
                      const cpu::Matrix& weight) const {
    const int64_t tokens = x.shape[0], width = x.shape[1];
    const bool quantized = weight.format == Format::Int4 || weight.format == Format::Int8;
    if (!quantized && !norm) return x.data;

    const int64_t blocks = ceil_div(width, cpu::kBlock);
    const int64_t row_bytes = weight.format == Format::Int4   ? blocks * sizeof(cpu::Int8Block)
                              : weight.format == Format::Int8 ? blocks * sizeof(cpu::Int16Block)
                                                              : width * sizeof(float);
    char* prepared = scratch<struct Prepared, char>(tokens * row_bytes);
    context.parallel_ranges(tokens, 16, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        const float* row = x.as<float>() + token * width;
        void* out = prepared + token * row_bytes;
        if (norm) {
          float* normed = quantized ? scratch<struct Normed>(width) : static_cast<float*>(out);
          kernels.rms_norm(row, norm, width, epsilon, normed);
          row = normed;
        }
        if (quantized) kernels.round_activations(row, width, weight.format, out);
      }
    });
    return prepared;
  }

  void run(const Context& context) const override {
    const Tensor x = context.input(0), bias = context.input(3), norm = context.input(4),
                 residual = context.input(5);
    require(x.rank == 2, "x must be [tokens, inputs]");
    const int64_t tokens = x.shape[0], inputs = x.shape[1];
    const int64_t halves = gate == cpu::Gate::None ? 1 : 2, width = outputs / halves;
    const cpu::Matrix weight = checked_matrix(context.input(1), context.input(2), outputs, inputs);
    require(!bias || bias.has_shape({outputs}), "the bias has the wrong shape");
    require(!norm || norm.has_shape({inputs}), "the norm's weight has the wrong shape");
    require(!residual || residual.has_shape({tokens, width}), "the residual has the wrong shape");

    float* y = static_cast<float*>(context.output(0, {tokens, width}));
    const cpu::Product product{weight,
                               prepare(context, x, norm.as<float>(), weight),
                               bias.as<float>(),
                               residual.as<float>(),
                               gate,
                               width,
                               y};
    if (tokens == 1 && weight.scales) {
      const int64_t grain = ceil_div(kWeightsPerTask, cpu::kStreams * cpu::kTileRows * inputs);
      return context.parallel_ranges(
          cpu::tiles_per_stream(product), grain,
          [&](int64_t begin, int64_t end) { kernels.multiply_streams(product, {begin, end}); });
    }
    const int64_t tiles = ceil_div(width, cpu::kTileRows);
    const int64_t tiles_per_task = ceil_div(kWeightsPerTask, cpu::kTileRows * inputs * halves);
    const int64_t tile_groups = ceil_div(tiles, tiles_per_task);
    context.parallel(tile_groups * ceil_div(tokens, kTokensPerTask), [&](int64_t task) {
      const int64_t tile = task % tile_groups * tiles_per_task;
      const int64_t token = task / tile_groups * kTokensPerTask;
      const int64_t count = std::min(kTokensPerTask, tokens - token);
      kernels.multiply(product, {token, token + count},
                       {tile, std::min(tiles, tile + tiles_per_task)},
                       scratch<Linear>(cpu::multiply_scratch(count, inputs)));
    });
  }
};

}  // namespace

const OpDefinition kLinear{
    "Linear",
    {Type::Float, Type::Any, Type::Half, Type::Float, Type::Float, Type::Float},
    2,
    {Type::Float},
    create_kernel<Linear>};

}  // namespace edgellm
