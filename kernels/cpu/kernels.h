// The inner loops, as a table that each instruction set fills. Callers have checked all sizes.
#pragma once

#include <math.h>

#include <cstdint>
#include <type_traits>
#include <utility>

namespace edgellm::cpu {

using Half = uint16_t;

constexpr int64_t kTileRows = 16;  // weight rows (outputs) in a tile
constexpr int64_t kBlock = 32;     // inputs that share a scale
constexpr int64_t kSpan = 128;     // keys that attention takes at a time
// A core reads memory faster from two distant places at once than from one.
constexpr int kStreams = 2;
constexpr int64_t kPairRows = kStreams * kTileRows;  // a matmul takes a pair of tiles at a time
constexpr int64_t kMostQueries = 384;                // that attention takes at a time

// Static, so that the linker cannot pick a copy compiled for another instruction set.
static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Range {
  int64_t begin, end;
};

struct Rows {
  const float* data;
  int64_t stride;
};

// Each is its bits for one weight.
enum class Format { Fp32 = 32, Fp16 = 16, Int8 = 8, Int5 = 5, Int4 = 4 };
enum class Gate : int64_t { None, Silu, GeluTanh, Relu, Gelu };
enum class Function : int64_t { Sin, Cos, Exp, Log, Sqrt, Tanh, Sigmoid, Softplus, Gelu, GeluTanh };

// Floats are row-major. Integers are [tile][block][bits][16 rows][4 bytes] beside scales
// [tile][block][16 rows]: see docs/bundle.md.
struct Matrix {
  Format format;
  int64_t rows, columns;
  const void* data;
  const Half* scales;
  bool coarse = false;  // whether INT8 weights meet Int8Blocks
};

static constexpr int64_t bits_of(Format format) { return static_cast<int64_t>(format); }

// Quantized activations. Each instruction set orders the values as its matmul needs.
template <class T>
struct Activations {
  T values[kBlock];
  float scale;
  int32_t offset;  // minus the weights' mid code times the sum of the values
};
using Int8Block = Activations<int8_t>;    // for INT4 and INT5 weights, and coarse INT8 ones
using Int16Block = Activations<int16_t>;  // for INT8 weights, which 8 bits would make drift more

// An RMS norm, or a layer norm if it is `centered`. Without a weight, there is none.
struct Norm {
  const float* weight;
  float epsilon;
  bool centered = false;
  const float* bias = nullptr;
};

// y = activation(gate(x W^T + bias)) * scale * factor + residual.
struct Product {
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

static constexpr int64_t pair_count(const Product& product) {
  return ceil_div(product.width, product.gate == Gate::None ? kPairRows : kTileRows);
}

// cos and sin are [tokens, pairs]. Value i of a head pairs with value i + pairs.
struct Rotation {
  const float *cos, *sin;
  int64_t pairs;
};

// A cache's cell is one head of one token. An Int8 cell ends with an exponent for each block.
enum class CellType { Fp32, Fp16, Int8 };

static constexpr int64_t cell_size(CellType type, int64_t head_size) {
  return head_size + (type == CellType::Int8 ? ceil_div(head_size, kBlock) : 0);
}

static constexpr int64_t value_bytes(CellType type) {
  return type == CellType::Int8 ? 1 : type == CellType::Fp16 ? 2 : 4;
}

// What a score gains from the distance between its query and its key. `buckets` has an entry for
// each distance from -reach to reach. Each query, and each key, has a gain for every bucket.
struct Relative {
  const int32_t* buckets;
  int64_t reach, count;
  const int64_t* places;  // of the queries, counted as the keys are
  Rows queries, keys;
};

// One KV head of one slot, and the `group` query heads that read it.
struct HeadGroup {
  Rows q;
  Rotation rotation;
  const int64_t* positions;  // the last key that each token sees, if it may not see them all
  const void *keys, *values;
  CellType type;
  int64_t capacity, size, group, window;
  float scale;
  int64_t pitch;  // values from one cell to the next
  Relative relative;
  Norm norm = {};          // of each query
  bool quantized = false;  // whether its matmuls may run on 16-bit integers
};

// The tokens of a step, for an op that keeps a fixed state in each slot.
struct Recurrence {
  Rows x;
  int64_t tokens, channels, slot_count;
  const int64_t *slots, *positions;
  float *y, *state;
};

// The state is [past, channels] and the taps [past + 1, channels], both oldest first.
struct Convolution {
  Recurrence step;
  const float *taps, *bias;
  int64_t past;
  Gate activation;
};

constexpr int64_t kScanChannels = 64;  // whose state stays in cache while the tokens pass

// The state is [channels, size]. `a` is [heads, size], or [heads] under `one_decay`.
struct Selection {
  Recurrence step;
  Rows b, c, steps, gate;
  const float *a, *step_bias, *skip;
  int64_t heads, groups, size;
  bool one_decay;
  float low, high;
};

// A channel's system is its poles, c, b, `rank` vectors to add and as many to read. Each, like
// its state, is the real parts of its modes and then the imaginary ones.
struct Modes {
  Recurrence step;
  const float* system;
  int64_t modes, rank;
};

// Each token's `top` chosen experts. `up` and `down` stack all `count` of them.
struct Mixture {
  const float* x;
  int64_t tokens, hidden, top;
  const int64_t* chosen;
  const float *shares, *norm, *residual;
  Matrix up, down;
  int64_t count, inner;
  Gate activation;
  bool gated;
  float epsilon;
  float* y;
};

// Floats of scratch that the kernels below may use.
static constexpr int64_t multiply_scratch(int64_t tokens) { return kPairRows * tokens; }
static constexpr int64_t matmul_scratch(int64_t depth) { return 16 * (depth + 6); }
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
  void (*write_cell)(const float* head, int64_t size, CellType, void* cell);
  void (*normalize)(const float* x, int64_t size, const Norm&, float* y);
  void (*prepare_head)(const float* head, int64_t size, const Norm&, const Rotation&, int64_t token,
                       float scale, float* y);
  void (*activate_all)(Gate, float* x, int64_t count);
  void (*apply)(Function, const float* x, int64_t count, float* y);
  void (*add_scaled)(const float* x, float scale, int64_t count, float* y);
  void (*quantize_activations)(const float* x, const Matrix& weight, void* blocks);
  void (*multiply)(const Product&, Range tokens, Range pairs, float* scratch);
  void (*matmul)(const float* a, const float* b, int64_t rows, int64_t depth, int64_t width,
                 float* y, float* scratch);
  int64_t (*multiply_at_peak)(int64_t rounds);
  void (*start_partials)(float* partials, int64_t count, int64_t head_size);
  // Queries are numbered token * group + head. Each span is merged into the queries' partials,
  // which lie `span_stride` further on for the next span.
  void (*attend)(const HeadGroup&, Range queries, Range positions, float* partials,
                 int64_t span_stride, float* scratch);
  void (*finish_partials)(float* partial, int64_t spans, int64_t span_stride, int64_t head_size,
                          float* y);
  void (*convolve)(const Convolution&, Range channels);
  void (*selective_scan)(const Selection&, Range channels);
  void (*modal_scan)(const Modes&, Range channels, float* scratch);
};

extern const Kernels kAvx512, kAvxVnni, kAvx2, kI8mm, kNeon, kPortable;

// The set that EDGELLM_KERNELS names, or else the best for this CPU.
const Kernels& select_kernels();

}  // namespace edgellm::cpu
