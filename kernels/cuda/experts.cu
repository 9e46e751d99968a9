// A mixture of experts, on the weights in the CPU's layout and with float32 activations.
//
// A token with one of its choices is a pair. Pairs that chose the same expert are put in groups,
// which share each read of its weights. The host never learns the choices, so a step can be part
// of a CUDA graph: it launches for the most groups that there could be, and spare blocks leave.
#include "cuda/common.cuh"

namespace edgellm::cuda {
namespace {

using cpu::Format;
using cpu::kBlock;
using cpu::kTileRows;

constexpr int kGroupPairs = 8;
constexpr int kSlices = kThreads / kTileRows;  // threads that share a row, a block of it each

struct Group {
  int expert, pairs;
  int pair[kGroupPairs];
};

// Everything but `mixture` lies in scratch. Inputs are padded with zeros to whole blocks.
struct Work {
  cpu::Mixture mixture;
  int64_t pairs, most_groups, width, padded_hidden, padded_inner;
  int* group_count;
  Group* groups;
  float *x, *inner, *outputs;
  size_t bytes = 0;

  Work(const cpu::Mixture& given, void* scratch)
      : mixture(given),
        pairs(given.tokens * given.top),
        most_groups(pairs / kGroupPairs + (pairs < given.count ? pairs : given.count)),
        width(cpu::round_up(given.inner, kTileRows)),
        padded_hidden(cpu::round_up(given.hidden, kBlock)),
        padded_inner(cpu::round_up(given.inner, kBlock)) {
    if (pairs > INT32_MAX) throw std::invalid_argument("a step has too many choices of experts");
    auto take = [&](auto*& part, int64_t count) {
      part = reinterpret_cast<decltype(+part)>(reinterpret_cast<uintptr_t>(scratch) + bytes);
      bytes += cpu::round_up(count * sizeof *part, 256);
    };
    const int64_t up_rows = given.up.rows / given.count, down_rows = given.down.rows / given.count;
    take(group_count, 1);
    take(groups, most_groups);
    take(x, given.tokens * padded_hidden);
    take(inner, pairs * padded_inner);
    take(outputs, pairs * (up_rows > down_rows ? up_rows : down_rows));
  }
};

// The first block makes the groups, and the others pad x.
__global__ void prepare(Work work) {
  const cpu::Mixture& mixture = work.mixture;
  if (blockIdx.x) {
    const int64_t at = thread_index() - kThreads;
    const int64_t token = at / work.padded_hidden, i = at % work.padded_hidden;
    if (token >= mixture.tokens) return;
    work.x[at] = i < mixture.hidden ? mixture.x[token * mixture.hidden + i] : 0;
    return;
  }
  if (threadIdx.x == 0) *work.group_count = 0;
  __syncthreads();
  for (int expert = threadIdx.x; expert < mixture.count; expert += kThreads) {
    Group* group = nullptr;
    for (int pair = 0; pair < work.pairs; ++pair) {
      if (mixture.chosen[pair] != expert) continue;
      if (!group || group->pairs == kGroupPairs) {
        group = work.groups + atomicAdd(work.group_count, 1);
        group->expert = expert;
        group->pairs = 0;
      }
      group->pair[group->pairs++] = pair;
    }
  }
}

struct Product {
  cpu::Matrix weight;
  int64_t rows, blocks;  // of one expert
  const float* x;
  int pairs_per_input;
  const int* group_count;
  const Group* groups;
  float* y;  // [pairs, rows]
};

// Quicker than a conversion: beside 2^23, a float's last place is 1.
__device__ inline float centred(unsigned code, int mid) {
  return __uint_as_float(0x4b000000u | code) - (8388608.0f + mid);
}

// One block of one row, and its scale.
template <Format kFormat>
__device__ inline float read_block(const Product& product, int64_t row, int64_t block, float* w) {
  constexpr int kBits = static_cast<int>(kFormat);
  const cpu::Matrix& weight = product.weight;
  if constexpr (kBits > 8) {
#pragma unroll
    for (int i = 0; i < kBlock; ++i) {
      const int64_t column = block * kBlock + i, at = row * weight.columns + column;
      w[i] = column >= weight.columns ? 0
             : kBits == 32            ? static_cast<const float*>(weight.data)[at]
                                      : __half2float(static_cast<const __half*>(weight.data)[at]);
    }
    return 1;
  } else {
    const int64_t tile = row / kTileRows * product.blocks + block, lane = row % kTileRows;
    const unsigned* words = static_cast<const unsigned*>(weight.data) + tile * kBits * kTileRows;
    unsigned own[kBits];
#pragma unroll
    for (int word = 0; word < kBits; ++word) own[word] = words[word * kTileRows + lane];
#pragma unroll
    for (int i = 0; i < kBlock; ++i) {
      unsigned code;
      if constexpr (kBits == 8) {
        code = own[i / 4] >> i % 4 * 8 & 255;
      } else {
        code = own[i / 8] >> i % 8 * 4 & 15;
      }
      if constexpr (kBits == 5) code |= (own[4] >> (i % 8 / 2 * 8 + i / 8 * 2 + i % 2) & 1) << 4;
      w[i] = centred(code, 1 << (kBits - 1));
    }
    return __half2float(reinterpret_cast<const __half*>(weight.scales)[tile * kTileRows + lane]);
  }
}

// A block of threads is one tile of one group.
template <Format kFormat>
__global__ void multiply(Product product) {
  __shared__ float parts[kGroupPairs][kThreads];
  const int64_t tiles = product.rows / kTileRows;
  if (blockIdx.x / tiles >= *product.group_count) return;
  const Group group = product.groups[blockIdx.x / tiles];
  const int64_t row = blockIdx.x % tiles * kTileRows + threadIdx.x % kTileRows;
  const int slice = threadIdx.x / kTileRows;

  float sums[kGroupPairs] = {};
  for (int64_t block = slice; block < product.blocks; block += kSlices) {
    float w[kBlock];
    const float scale = read_block<kFormat>(product, group.expert * product.rows + row, block, w);
#pragma unroll
    for (int k = 0; k < kGroupPairs; ++k) {
      if (k >= group.pairs) continue;
      const int64_t input = group.pair[k] / product.pairs_per_input;
      const float4* x =
          reinterpret_cast<const float4*>(product.x + (input * product.blocks + block) * kBlock);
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
  for (int k = 0; k < kGroupPairs; ++k) parts[k][threadIdx.x] = sums[k];
  __syncthreads();

  static_assert(kSlices == kGroupPairs, "each slice finishes one pair");
  if (slice >= group.pairs) return;
  float total = 0;
  for (int i = threadIdx.x % kTileRows; i < kThreads; i += kTileRows) total += parts[slice][i];
  product.y[product.groups[blockIdx.x / tiles].pair[slice] * product.rows + row] = total;
}

void multiply_all(const Work& work, const cpu::Matrix& weight, const float* x, int64_t per_input,
                  void* stream) {
  const Product product{weight,
                        weight.rows / work.mixture.count,
                        cpu::ceil_div(weight.columns, kBlock),
                        x,
                        static_cast<int>(per_input),
                        work.group_count,
                        work.groups,
                        work.outputs};
  void (*kernel)(Product) = multiply<Format::Int4>;
  if (weight.format == Format::Int5) kernel = multiply<Format::Int5>;
  if (weight.format == Format::Int8) kernel = multiply<Format::Int8>;
  if (weight.format == Format::Fp16) kernel = multiply<Format::Fp16>;
  if (weight.format == Format::Fp32) kernel = multiply<Format::Fp32>;
  launch(kernel, work.most_groups * (product.rows / kTileRows), product, stream);
}

__global__ void activate_inner(Work work) {
  const cpu::Mixture& mixture = work.mixture;
  const int64_t at = thread_index(), pair = at / work.padded_inner, i = at % work.padded_inner;
  if (pair >= work.pairs) return;
  const float* up = work.outputs + pair * (mixture.gated + 1) * work.width;
  work.inner[at] = i >= mixture.inner ? 0
                                      : activate(mixture.activation, up[i]) *
                                            (mixture.gated ? up[work.width + i] : 1);
}

__global__ void add_shares(Work work) {
  const cpu::Mixture& mixture = work.mixture;
  const int64_t at = thread_index(), token = at / mixture.hidden, i = at % mixture.hidden;
  if (token >= mixture.tokens) return;
  const int64_t rows = mixture.down.rows / mixture.count;
  float sum = mixture.residual ? mixture.residual[at] : 0;
  for (int64_t pair = token * mixture.top; pair < (token + 1) * mixture.top; ++pair) {
    const bool known = mixture.chosen[pair] >= 0 && mixture.chosen[pair] < mixture.count;
    sum += known ? mixture.shares[pair] * work.outputs[pair * rows + i] : not_a_number();
  }
  mixture.y[at] = sum;
}

}  // namespace

size_t mixture_scratch(const cpu::Mixture& mixture) { return Work(mixture, nullptr).bytes; }

void mix(const cpu::Mixture& mixture, void* scratch, void* stream) {
  const Work work(mixture, scratch);
  launch(prepare, 1 + cpu::ceil_div(mixture.tokens * work.padded_hidden, kThreads), work, stream);
  multiply_all(work, mixture.up, work.x, mixture.top, stream);
  launch(activate_inner, cpu::ceil_div(work.pairs * work.padded_inner, kThreads), work, stream);
  multiply_all(work, mixture.down, work.inner, 1, stream);
  launch(add_shares, cpu::ceil_div(mixture.tokens * mixture.hidden, kThreads), work, stream);
}

}  // namespace edgellm::cuda
