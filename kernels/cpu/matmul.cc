#include "cpu/matmul.h"

#include <cstring>

#include "ops/operands.h"

namespace edgellm {
namespace {

// Tokens whose activations stay in L2 while the tiles of a weight pass over them.
constexpr int64_t kTokensPerPass = 144;
// With more tokens than this, a matmul is bound by arithmetic and not by memory.
constexpr int64_t kMemoryBoundTokens = 24;
// Large enough to hide the cost of claiming a task, small enough that threads end together.
constexpr int64_t kWeightsPerTask = 56 * 1024;
// Claiming a task interrupts a thread's stream of weights. So where memory is the bound, each
// thread has only three, which start at these sixteenths of its share.
constexpr int64_t kTaperedStarts[] = {0, 11, 14};

// A matmul's work is a list of units, each a pair of tiles for the tokens of one pass.
int64_t pass_count(const cpu::MatmulArgs& args) { return ceil_div(args.tokens, kTokensPerPass); }

void run_units(const cpu::Kernels& kernels, const cpu::MatmulArgs& args, cpu::Range units) {
  const int64_t pairs = cpu::pair_count(args), passes = pass_count(args);
  // Every set's groups of tokens fill a multiple of 12.
  const int64_t length = round_up(ceil_div(args.tokens, passes), 12);
  float* sums = scratch<cpu::MatmulArgs>(cpu::multiply_scratch(length));
  for (int64_t pass = units.begin / pairs; pass * pairs < units.end; ++pass) {
    kernels.multiply(args, {pass * length, std::min(args.tokens, (pass + 1) * length)},
                     {std::max<int64_t>(0, units.begin - pass * pairs),
                      std::min(pairs, units.end - pass * pairs)},
                     sums);
  }
}

}  // namespace

int64_t prepared_bytes(const Matrix& weight) {
  const int64_t blocks = ceil_div(weight.columns, kBlock);
  if (!weight.scales) return weight.columns * sizeof(float);
  const bool wide = weight.format == Format::Int8 && !weight.coarse;
  return blocks * (wide ? sizeof(cpu::Int16Block) : sizeof(cpu::Int8Block));
}

void prepare_row(const cpu::Kernels& kernels, const float* row, const Norm& norm,
                 const Matrix& weight, void* prepared) {
  const int64_t size = weight.columns;
  if (norm.weight) {
    float* normed = scratch<Norm>(size);
    kernels.normalize(row, size, norm, normed);
    row = normed;
  }
  if (weight.scales) return kernels.quantize_activations(row, weight, prepared);
  std::memcpy(prepared, row, size * sizeof(float));
}

const void* prepare_rows(const Context& context, const cpu::Kernels& kernels, Rows x,
                         int64_t tokens, const Norm& norm, const Matrix& weight) {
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

void multiply_all(const Context& context, const cpu::Kernels& kernels,
                  const cpu::MatmulArgs* matmuls, int64_t count) {
  int64_t* starts = scratch<struct Starts, int64_t>(count + 1);
  int64_t tokens = starts[0] = 0;
  for (int64_t i = 0; i < count; ++i) {
    starts[i + 1] = starts[i] + cpu::pair_count(matmuls[i]) * pass_count(matmuls[i]);
    tokens += matmuls[i].tokens;
  }
  auto run = [&](int64_t begin, int64_t end) {
    for (int64_t i = std::upper_bound(starts, starts + count, begin) - starts - 1; begin < end;
         ++i) {
      const int64_t stop = std::min(end, starts[i + 1]);
      run_units(kernels, matmuls[i], {begin - starts[i], stop - starts[i]});
      begin = stop;
    }
  };
  const int64_t units = starts[count], threads = context.threads();
  const int64_t grain = ceil_div(kWeightsPerTask, cpu::kPairRows * matmuls->weight.columns);
  if (tokens > kMemoryBoundTokens * count || units < 3 * threads * grain) {
    return context.parallel_ranges(units, grain, run);
  }
  auto start = [&](int64_t task) {
    return ((task / 3 * 16 + kTaperedStarts[task % 3]) * units + 8 * threads) / (16 * threads);
  };
  context.parallel(3 * threads, [&](int64_t task) { run(start(task), start(task + 1)); });
}

}  // namespace edgellm
