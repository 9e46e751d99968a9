// A mixture of experts, on the weights in the CPU's layout and with float32 activations.
//
// A token with one of its choices is a pair. Pairs that chose the same expert are put in groups,
// which share each read of its weights. The host never learns the choices, so a step can be part
// of a CUDA graph: it launches for the most groups that there could be, and spare blocks leave.
#include <type_traits>

#include "cuda/common.cuh"

namespace edgellm::cuda {
namespace {

// Pairs in a group, for a step that leaves each expert few of them, and for one that leaves many.
constexpr int kFewPairs = 8, kManyPairs = 32;
constexpr int kSlices = kThreads / kTileRows;  // threads that share a row, a block of it each

struct Group {
  int expert, first, pairs;  // `first` is a place in the order of pairs
};

// Everything but `moe` lies in scratch. Inputs are padded with zeros to whole blocks.
struct Work {
  MoeArgs moe;
  int64_t pairs, group_pairs, most_groups, width, padded_hidden, padded_inner;
  int* order;  // the pairs, by expert
  Group* groups;
  float *x, *inner, *outputs;
  size_t bytes = 0;

  Work(const MoeArgs& given, void* scratch)
      : moe(given),
        pairs(given.tokens * given.top),
        group_pairs(pairs > kFewPairs * given.count ? kManyPairs : kFewPairs),
        most_groups(groups_for(pairs, given.count)),
        width(round_up(given.inner, kTileRows)),
        padded_hidden(round_up(given.hidden, kBlock)),
        padded_inner(round_up(given.inner, kBlock)) {
    if (pairs > INT32_MAX) throw std::invalid_argument("a step has too many choices of experts");
    auto take = [&](auto*& part, int64_t count) {
      part = reinterpret_cast<decltype(+part)>(reinterpret_cast<uintptr_t>(scratch) + bytes);
      bytes += round_up(count * sizeof *part, 256);
    };
    const int64_t up_rows = given.up.rows / given.count, down_rows = given.down.rows / given.count;
    take(order, pairs);
    take(groups, most_groups);
    take(x, given.tokens * padded_hidden);
    take(inner, pairs * padded_inner);
    take(outputs, pairs * (up_rows > down_rows ? up_rows : down_rows));
  }

  // Enough, however the pairs are spread. So an expert can place its groups knowing only how many
  // pairs come before its own.
  __host__ __device__ int64_t groups_for(int64_t some_pairs, int64_t experts) const {
    return some_pairs / group_pairs + (some_pairs < experts ? some_pairs : experts);
  }
};

// A block for each expert makes its groups, and the others pad x.
__global__ void prepare(Work work) {
  const MoeArgs& moe = work.moe;
  if (blockIdx.x >= moe.count) {
    const int64_t at = thread_index() - moe.count * kThreads;
    const int64_t token = at / work.padded_hidden, i = at % work.padded_hidden;
    if (token >= moe.tokens) return;
    work.x[at] = i < moe.hidden ? moe.x[token * moe.hidden + i] : 0;
    return;
  }
  __shared__ int before, routed;
  const int expert = blockIdx.x;
  if (threadIdx.x == 0) before = routed = 0;
  __syncthreads();
  int earlier = 0;
  for (int64_t pair = threadIdx.x; pair < work.pairs; pair += kThreads) {
    earlier += moe.expert_ids[pair] < expert;
  }
  if (earlier) atomicAdd(&before, earlier);
  __syncthreads();
  // The order varies from run to run, and no sum depends on it.
  for (int64_t pair = threadIdx.x; pair < work.pairs; pair += kThreads) {
    if (moe.expert_ids[pair] == expert) work.order[before + atomicAdd(&routed, 1)] = pair;
  }
  __syncthreads();
  // The first and the last expert also clear the places left by choices that are out of range.
  const int64_t base = expert ? work.groups_for(before, expert) : 0;
  const int64_t end =
      expert + 1 < moe.count ? work.groups_for(before + routed, expert + 1) : work.most_groups;
  for (int64_t i = threadIdx.x; i < end - base; i += kThreads) {
    const int done = i * work.group_pairs < routed ? i * work.group_pairs : routed;
    const int pairs = routed - done < work.group_pairs ? routed - done : work.group_pairs;
    work.groups[base + i] = {expert, before + done, pairs};
  }
}

struct MatmulArgs {
  Matrix weight;
  int64_t rows, blocks;  // of one expert
  const float* x;
  int pairs_per_input;
  const int* order;
  const Group* groups;
  float* y;  // [pairs, rows]
};

// Quicker than a conversion: beside 2^23, a float's last place is 1.
__device__ inline float centred(unsigned code, int mid) {
  return __uint_as_float(0x4b000000u | code) - (8388608.0f + mid);
}

// One block of one row, and its scale.
template <Format kFormat>
__device__ inline float read_block(const MatmulArgs& args, int64_t row, int64_t block, float* w) {
  constexpr int kBits = static_cast<int>(kFormat);
  const Matrix& weight = args.weight;
  if constexpr (kBits > 8) {
    using Value = std::conditional_t<kBits == 32, float, __half>;
    constexpr int kAtOnce = sizeof(float4) / sizeof(Value);
    struct alignas(float4) Run {
      Value values[kAtOnce];
    };
    const Value* values = static_cast<const Value*>(weight.data) + row * weight.columns;
    const int64_t first = block * kBlock, left = weight.columns - first;
    if (left >= kBlock && reinterpret_cast<uintptr_t>(values) % sizeof(Run) == 0) {
#pragma unroll
      for (int i = 0; i < kBlock; i += kAtOnce) {
        const Run run = *reinterpret_cast<const Run*>(values + first + i);
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j) w[i + j] = run.values[j];
      }
      return 1;
    }
#pragma unroll
    for (int i = 0; i < kBlock; ++i) w[i] = i < left ? static_cast<float>(values[first + i]) : 0;
    return 1;
  } else {
    const int64_t tile = row / kTileRows * args.blocks + block, lane = row % kTileRows;
    const unsigned* words = static_cast<const unsigned*>(weight.data) + tile * kBits * kTileRows;
    unsigned row_words[kBits];
#pragma unroll
    for (int word = 0; word < kBits; ++word) row_words[word] = words[word * kTileRows + lane];
#pragma unroll
    for (int i = 0; i < kBlock; ++i) {
      unsigned code;
      if constexpr (kBits == 8) {
        code = row_words[i / 4] >> i % 4 * 8 & 255;
      } else {
        code = row_words[i / 8] >> i % 8 * 4 & 15;
      }
      if constexpr (kBits == 5)
        code |= (row_words[4] >> (i % 8 / 2 * 8 + i / 8 * 2 + i % 2) & 1) << 4;
      w[i] = centred(code, 1 << (kBits - 1));
    }
    return __half2float(reinterpret_cast<const __half*>(weight.scales)[tile * kTileRows + lane]);
  }
}

__device__ inline const float4* input_of(const MatmulArgs& args, int pair) {
  return reinterpret_cast<const float4*>(args.x +
                                         pair / args.pairs_per_input * args.blocks * kBlock);
}

// A block of threads is one tile of one group, so that even one token's matmul fills the GPU.
template <Format kFormat>
__global__ void multiply_few(MatmulArgs args) {
  __shared__ float parts[kFewPairs][kThreads];
  const unsigned tiles = args.rows / kTileRows;
  const Group group = args.groups[blockIdx.x / tiles];
  if (!group.pairs) return;
  const int64_t row = blockIdx.x % tiles * kTileRows + threadIdx.x % kTileRows;
  const int slice = threadIdx.x / kTileRows;
  const int* pairs = args.order + group.first;

  float sums[kFewPairs] = {};
  for (int64_t block = slice; block < args.blocks; block += kSlices) {
    float w[kBlock];
    const float scale = read_block<kFormat>(args, group.expert * args.rows + row, block, w);
#pragma unroll
    for (int k = 0; k < kFewPairs; ++k) {
      if (k >= group.pairs) break;
      const float4* x = input_of(args, pairs[k]) + block * (kBlock / 4);
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kBlock; i += 4) {
        const float4 v = x[i / 4];
        sum += w[i] * v.x + w[i + 1] * v.y + w[i + 2] * v.z + w[i + 3] * v.w;
      }
      sums[k] += scale * sum;
    }
  }
#pragma unroll
  for (int k = 0; k < kFewPairs; ++k) parts[k][threadIdx.x] = sums[k];
  __syncthreads();

  static_assert(kSlices == kFewPairs, "each slice finishes one pair");
  if (slice >= group.pairs) return;
  float total = 0;
  for (int i = threadIdx.x % kTileRows; i < kThreads; i += kTileRows) total += parts[slice][i];
  args.y[pairs[slice] * args.rows + row] = total;
}

__device__ inline void add_scaled(float4& sum, const float4& w, float x) {
  sum = {sum.x + w.x * x, sum.y + w.y * x, sum.z + w.z * x, sum.w + w.w * x};
}

// A block of threads is kThreads rows of one group. Each thread unpacks one row for all of them,
// and sums four rows for its warp's pairs.
template <Format kFormat>
__global__ void multiply_many(MatmulArgs args) {
  constexpr int kWarp = kThreads / 4, kOwn = kManyPairs / 4, kQuads = kBlock / 4;
  __shared__ float4 weights[kBlock][kWarp], inputs[kManyPairs][kQuads];
  const unsigned spans = (args.rows + kThreads - 1) / kThreads;
  const Group group = args.groups[blockIdx.x / spans];
  if (!group.pairs) return;
  const int64_t first_row = blockIdx.x % spans * kThreads;
  const int lane = threadIdx.x % kWarp, first_pair = threadIdx.x / kWarp * kOwn;
  const int* pairs = args.order + group.first;
  // Spare threads repeat the first row or pair, whose sums nobody stores.
  const int64_t row = first_row + threadIdx.x < args.rows ? first_row + threadIdx.x : 0;
  static_assert(kManyPairs * kQuads == 2 * kThreads, "each thread fetches two quads of inputs");
  const int fetched = threadIdx.x / (kQuads / 2), quad = threadIdx.x % (kQuads / 2) * 2;
  const float4* x = input_of(args, pairs[fetched < group.pairs ? fetched : 0]) + quad;

  float4 sums[kOwn] = {};
  for (int64_t block = 0; block < args.blocks; ++block, x += kQuads) {
    float w[kBlock];
    const float4 quads[] = {x[0], x[1]};
    const float scale = read_block<kFormat>(args, group.expert * args.rows + row, block, w);
    __syncthreads();
    inputs[fetched][quad] = quads[0];
    inputs[fetched][quad + 1] = quads[1];
#pragma unroll
    for (int i = 0; i < kBlock; ++i) {
      reinterpret_cast<float*>(weights[i])[threadIdx.x] = scale * w[i];
    }
    __syncthreads();
    if (first_pair >= group.pairs) continue;
#pragma unroll 4
    for (int i = 0; i < kBlock; i += 4) {
      const float4 a = weights[i][lane], b = weights[i + 1][lane];
      const float4 c = weights[i + 2][lane], d = weights[i + 3][lane];
#pragma unroll
      for (int k = 0; k < kOwn; ++k) {
        const float4 v = inputs[first_pair + k][i / 4];
        add_scaled(sums[k], a, v.x);
        add_scaled(sums[k], b, v.y);
        add_scaled(sums[k], c, v.z);
        add_scaled(sums[k], d, v.w);
      }
    }
  }
  if (first_row + 4 * lane >= args.rows) return;
#pragma unroll
  for (int k = 0; k < kOwn; ++k) {
    if (first_pair + k >= group.pairs) break;
    float* y = args.y + pairs[first_pair + k] * args.rows + first_row;
    reinterpret_cast<float4*>(y)[lane] = sums[k];
  }
}

template <Format kFormat>
void multiply(const Work& work, const MatmulArgs& args, void* stream) {
  const bool few = work.group_pairs == kFewPairs;
  launch(few ? multiply_few<kFormat> : multiply_many<kFormat>,
         work.most_groups * ceil_div(args.rows, few ? kTileRows : kThreads), args, stream);
}

void multiply_all(const Work& work, const Matrix& weight, const float* x, int64_t per_input,
                  void* stream) {
  const MatmulArgs args{weight,
                        weight.rows / work.moe.count,
                        ceil_div(weight.columns, kBlock),
                        x,
                        static_cast<int>(per_input),
                        work.order,
                        work.groups,
                        work.outputs};
  if (weight.format == Format::Int4) multiply<Format::Int4>(work, args, stream);
  if (weight.format == Format::Int5) multiply<Format::Int5>(work, args, stream);
  if (weight.format == Format::Int8) multiply<Format::Int8>(work, args, stream);
  if (weight.format == Format::Fp16) multiply<Format::Fp16>(work, args, stream);
  if (weight.format == Format::Fp32) multiply<Format::Fp32>(work, args, stream);
}

__global__ void activate_inner(Work work) {
  const MoeArgs& moe = work.moe;
  const int64_t at = thread_index(), pair = at / work.padded_inner, i = at % work.padded_inner;
  if (pair >= work.pairs) return;
  const float* up = work.outputs + pair * (moe.gated + 1) * work.width;
  work.inner[at] =
      i >= moe.inner ? 0 : activate(moe.activation, up[i]) * (moe.gated ? up[work.width + i] : 1);
}

__global__ void sum_experts(Work work) {
  const MoeArgs& moe = work.moe;
  const int64_t at = thread_index(), token = at / moe.hidden, i = at % moe.hidden;
  if (token >= moe.tokens) return;
  const int64_t rows = moe.down.rows / moe.count;
  float sum = moe.residual ? moe.residual[at] : 0;
#pragma unroll 4
  for (int64_t pair = token * moe.top; pair < (token + 1) * moe.top; ++pair) {
    const bool known = moe.expert_ids[pair] >= 0 && moe.expert_ids[pair] < moe.count;
    // Read whatever the choice, so that no load waits for another.
    const float part = moe.routing_weights[pair] * work.outputs[pair * rows + i];
    sum += known ? part : not_a_number();
  }
  moe.y[at] = sum;
}

}  // namespace

size_t moe_scratch(const MoeArgs& moe) { return Work(moe, nullptr).bytes; }

void experts(const MoeArgs& moe, void* scratch, void* stream) {
  const Work work(moe, scratch);
  launch(prepare, moe.count + ceil_div(moe.tokens * work.padded_hidden, kThreads), work, stream);
  multiply_all(work, moe.up, work.x, moe.top, stream);
  launch(activate_inner, ceil_div(work.pairs * work.padded_inner, kThreads), work, stream);
  multiply_all(work, moe.down, work.inner, 1, stream);
  launch(sum_experts, ceil_div(moe.tokens * moe.hidden, kThreads), work, stream);
}

}  // namespace edgellm::cuda
