#include "ops/products.h"

#include <cstring>

#include "ops/operands.h"

namespace edgellm {
namespace {

using cpu::ceil_div;
using cpu::Format;

// Tokens whose activations stay in L2 while the tiles of a weight pass over them.
constexpr int64_t kTokensPerTask = 128;
// Large enough to hide the cost of claiming a task, small enough that threads end together.
constexpr int64_t kWeightsPerTask = 56 * 1024;

// How a job is cut into tasks.
struct Split {
  bool streams;
  int64_t tiles, grain, runs, tasks;

  explicit Split(const Job& job) : streams(job.tokens == 1 && job.product.weight.scales) {
    const cpu::Product& product = job.product;
    const int64_t reads = streams ? cpu::kStreams : product.gate == cpu::Gate::None ? 1 : 2;
    tiles = streams ? cpu::tiles_per_stream(product) : ceil_div(product.width, cpu::kTileRows);
    grain = ceil_div(kWeightsPerTask, reads * cpu::kTileRows * product.weight.columns);
    runs = ceil_div(tiles, grain);
    tasks = runs * ceil_div(job.tokens, kTokensPerTask);
  }
};

void run_task(const cpu::Kernels& kernels, const Job& job, int64_t task) {
  const Split split(job);
  const int64_t tile = task % split.runs * split.grain, token = task / split.runs * kTokensPerTask;
  const cpu::Range tiles{tile, std::min(split.tiles, tile + split.grain)};
  if (split.streams) return kernels.multiply_streams(job.product, tiles);
  const int64_t count = std::min(kTokensPerTask, job.tokens - token);
  kernels.multiply(job.product, {token, token + count}, tiles,
                   scratch<Job>(cpu::multiply_scratch(count, job.product.weight.columns)));
}

}  // namespace

int64_t prepared_bytes(const cpu::Matrix& weight) {
  const int64_t blocks = ceil_div(weight.columns, cpu::kBlock);
  if (!weight.scales) return weight.columns * sizeof(float);
  if (weight.coarse) return blocks * sizeof(cpu::Int7Block);
  return blocks *
         (weight.format == Format::Int8 ? sizeof(cpu::Int16Block) : sizeof(cpu::Int8Block));
}

void prepare_row(const cpu::Kernels& kernels, const float* row, Norm norm,
                 const cpu::Matrix& weight, void* prepared) {
  const int64_t size = weight.columns;
  if (norm.weight) {
    float* normed = scratch<Norm>(size);
    kernels.rms_norm(row, norm.weight, size, norm.epsilon, normed);
    row = normed;
  }
  if (weight.scales) return kernels.round_activations(row, weight, prepared);
  std::memcpy(prepared, row, size * sizeof(float));
}

const void* prepare_rows(const Context& context, const cpu::Kernels& kernels, cpu::Rows x,
                         int64_t tokens, Norm norm, const cpu::Matrix& weight) {
  if (!weight.scales && !norm.weight && x.stride == weight.columns) return x.data;
  const int64_t row_bytes = prepared_bytes(weight);
  char* prepared = scratch<struct Prepared, char>(tokens * row_bytes);
  context.parallel_ranges(tokens, 16, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      prepare_row(kernels, x.data + token * x.stride, norm, weight, prepared + token * row_bytes);
    }
  });
  return prepared;
}

void multiply_all(const Context& context, const cpu::Kernels& kernels, const Job* jobs,
                  int64_t count) {
  int64_t* starts = scratch<Split, int64_t>(count + 1);
  starts[0] = 0;
  for (int64_t job = 0; job < count; ++job) starts[job + 1] = starts[job] + Split(jobs[job]).tasks;
  context.parallel(starts[count], [&](int64_t task) {
    const int64_t job = std::upper_bound(starts, starts + count, task) - starts - 1;
    run_task(kernels, jobs[job], task - starts[job]);
  });
}

}  // namespace edgellm
