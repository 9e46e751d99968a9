// The inner loops, as a table that each instruction set fills. Callers have checked all sizes.
#pragma once

#include <math.h>

#include <cstdint>
#include <type_traits>
#include <utility>

#include "ops/args.h"

namespace edgellm::cpu {

constexpr int64_t kSpan = 128;  // keys that attention takes at a time
// A core reads memory faster from two distant places at once than from one.
constexpr int kStreams = 2;
constexpr int64_t kPairRows = kStreams * kTileRows;  // a matmul takes a pair of tiles at a time
constexpr int64_t kMostQueries = 384;                // that attention takes at a time

struct Range {
  int64_t begin, end;
};

enum class Function : int64_t { Sin, Cos, Exp, Log, Sqrt, Tanh, Sigmoid, Softplus, Gelu, GeluTanh };

// Quantized activations. Each instruction set orders the values as its matmul needs.
template <class T>
struct Activations {
  T values[kBlock];
  float scale;
  int32_t offset;  // minus the weights' mid code times the sum of the values
};
using Int8Block = Activations<int8_t>;    // for INT4 and INT5 weights, and coarse INT8 ones
using Int16Block = Activations<int16_t>;  // for INT8 weights, which 8 bits would make drift more

// y = activation(gate(x W^T + bias)) * scale * factor + residual.
struct MatmulArgs {
  Matrix weight;
  const void* x;  // per token: floats or blocks, by the weight's format
  int64_t tokens, width;
  float* y;
  Gate gate = Gate::None;  // when set, gate(first half of the rows) * second half
  Gate activation = Gate::None;
  const float *bias = nullptr, *residual = nullptr;
  float scale = 1;
  Rows factor = {};
};

static constexpr int64_t pair_count(const MatmulArgs& args) {
  return ceil_div(args.width, args.gate == Gate::None ? kPairRows : kTileRows);
}

// The bias of a score, by the distance between its query and its key. `buckets` has an entry for
// each distance from -reach to reach. Each query, and each key, has a bias for every bucket.
struct RelativeBias {
  const int32_t* buckets;
  int64_t reach, count;
  const int64_t* query_positions;  // counted as the keys are
  Rows queries, keys;
};

// One KV head of one slot, and the `group` query heads that read it.
struct HeadGroup {
  Rows q;
  Rotation rotation;
  const int64_t* positions;  // the last key that each token sees, if it may not see them all
  const void *keys, *values;
  EntryType type;
  int64_t capacity, size, group, window;
  float scale;
  int64_t pitch;  // values from one entry to the next
  RelativeBias relative;
  Norm norm = {};          // of each query
  bool quantized = false;  // whether its matmuls may run on 16-bit integers
};

constexpr int64_t kScanChannels = 64;  // whose state stays in cache while the tokens pass

// Floats of scratch that the kernels below may use.
static constexpr int64_t multiply_scratch(int64_t tokens) { return kPairRows * tokens; }
static constexpr int64_t batch_matmul_scratch(int64_t depth) { return 16 * (depth + 6); }
static constexpr int64_t attention_scratch(int64_t head_size, int64_t queries) {
  return (2 * kSpan + 64 + queries) * round_up(head_size, 32);
}

// A query's softmax over some keys: its weighted values, the peak that was taken from its scores,
// which are in base 2, and its sum of weights.
static constexpr int64_t partial_peak(int64_t head_size) { return round_up(head_size, 16); }
static constexpr int64_t partial_total(int64_t head_size) { return partial_peak(head_size) + 1; }
static constexpr int64_t partial_size(int64_t head_size) { return partial_peak(head_size) + 16; }

struct Kernels {
  void (*widen)(const Half* x, int64_t count, float* y);
  void (*write_entry)(const float* head, int64_t size, EntryType, void* entry);
  void (*normalize)(const float* x, int64_t size, const Norm&, float* y);
  void (*prepare_head)(const float* head, int64_t size, const Norm&, const Rotation&, int64_t token,
                       float scale, float* y);
  void (*activate_all)(Gate, float* x, int64_t count);
  void (*apply)(Function, const float* x, int64_t count, float* y);
  void (*add_scaled)(const float* x, float scale, int64_t count, float* y);
  void (*quantize_activations)(const float* x, const Matrix& weight, void* blocks);
  void (*multiply)(const MatmulArgs&, Range tokens, Range pairs, float* scratch);
  void (*batch_matmul)(const float* a, const float* b, int64_t rows, int64_t depth, int64_t width,
                       float* y, float* scratch);
  int64_t (*multiply_at_peak)(int64_t rounds);
  void (*start_partials)(float* partials, int64_t count, int64_t head_size);
  // Queries are numbered token * group + head. Each span is merged into the queries' partials,
  // which lie `span_stride` further on for the next span.
  void (*attend)(const HeadGroup&, Range queries, Range positions, float* partials,
                 int64_t span_stride, float* scratch);
  void (*finish_partials)(float* partial, int64_t spans, int64_t span_stride, int64_t head_size,
                          float* y);
  void (*convolve)(const ConvArgs&, Range channels);
  void (*selective_scan)(const ScanArgs&, Range channels);
  void (*modal_scan)(const ModalScanArgs&, Range channels, float* scratch);
};

extern const Kernels kAvx512, kAvxVnni, kAvx2, kI8mm, kNeon, kPortable;

// The set that EDGELLM_KERNELS names, or else the best for this CPU.
const Kernels& select_kernels();

}  // namespace edgellm::cpu
