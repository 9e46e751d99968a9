// The inner loops, as a table that each instruction set fills. Callers have checked all sizes.
#pragma once

#include <cstdint>

namespace edgellm::cpu {

using Half = uint16_t;

constexpr int64_t kTileRows = 16;  // weight rows (outputs) in a tile
constexpr int64_t kBlock = 32;     // inputs that share a scale
constexpr int64_t kSpan = 128;     // keys that attention takes at a time
// A core reads memory faster from two distant places at once than from one.
constexpr int kStreams = 2;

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

// Floats are row-major. Integers are [tile][block][bits][16 rows][4 bytes] beside scales
// [tile][block][16 rows]: see docs/bundle.md.
struct Matrix {
  Format format;
  int64_t rows, columns;
  const void* data;
  const Half* scales;
  bool coarse = false;  // whether INT8 weights meet Int7Blocks
};

static constexpr int64_t bits_of(Format format) { return static_cast<int64_t>(format); }

// Sixteen rows of an integer matrix.
struct Tile {
  const uint8_t* codes;
  const Half* scales;
  int64_t blocks;
};

// Activations for INT4 and INT5 weights. Each instruction set orders the values as its product
// needs.
struct Int8Block {
  int8_t values[kBlock];
  float scale;
  int16_t zero_point[2];  // minus the mid code times the sum of the values, in two parts
};

// Activations for INT8 weights. AVX2 has no 8-bit product that is safe from overflow at this
// width, so 16 bits cost no more, and they drift less.
struct Int16Block {
  int16_t values[kBlock];
  float scale;
  int32_t zero_point;  // -128 times the sum, for a product that leaves the codes unsigned
};

// The quicker activations for INT8 weights: within +-64, two 8-bit products cannot overflow.
struct Int7Block {
  int8_t values[kBlock];
  float scale;
  int32_t zero_point;  // as above
};

struct Product {
  Matrix weight;
  const void* x;  // per token: floats or blocks, by the weight's format
  const float *bias, *residual;
  Gate gate;      // when set, y = gate(first half of the rows) * second half
  int64_t width;  // of y
  float* y;
  Gate activation = Gate::None;  // of a product that is not gated
};

// For one token, y's tiles are cut into equal runs that are read side by side. A gated tile
// reads both halves of the weight, and so counts as two streams.
static constexpr int64_t tiles_per_stream(const Product& product) {
  return ceil_div(ceil_div(product.width, kTileRows),
                  kStreams / (product.gate == Gate::None ? 1 : 2));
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
  const int64_t* positions;
  const void *keys, *values;
  CellType type;
  int64_t capacity, size, group, window;
  float scale;
  int64_t pitch;  // values from one cell to the next
  Relative relative;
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
static constexpr int64_t multiply_scratch(int64_t tokens, int64_t inputs) {
  return kTileRows * (2 * tokens + round_up(inputs, kBlock));
}
static constexpr int64_t attention_scratch(int64_t head_size) {
  return (kSpan + 64) * (round_up(head_size, 32) + 32);
}
// A span's result for one query: its largest score, its sum of weights, its weighted values.
static constexpr int64_t partial_size(int64_t head_size) { return 2 + head_size; }

struct Kernels {
  void (*widen)(const Half* x, int64_t count, float* y);
  void (*write_cell)(const float* head, int64_t size, CellType, void* cell);
  void (*rms_norm)(const float* x, const float* weight, int64_t size, float epsilon, float* y);
  void (*rotate)(const float* head, int64_t size, const Rotation&, int64_t token, float scale,
                 float* y);
  void (*activate_all)(Gate, float* x, int64_t count);
  void (*add_scaled)(const float* x, float scale, int64_t count, float* y);
  void (*round_activations)(const float* x, const Matrix& weight, void* blocks);
  void (*multiply)(const Product&, Range tokens, Range tiles, float* scratch);
  // One token and integer weights: these tiles of every stream.
  void (*multiply_streams)(const Product&, Range tiles);
  int64_t queries_per_block;
  void (*attend_block)(const HeadGroup&, Range queries, Range positions, float* y, int64_t stride,
                       float* scratch);
  void (*attend_span)(const HeadGroup&, int64_t token, Range positions, float* partials,
                      float* scratch);
  void (*convolve)(const Convolution&, Range channels);
  void (*selective_scan)(const Selection&, Range channels);
  void (*modal_scan)(const Modes&, Range channels, float* scratch);
};

extern const Kernels kAvx2, kNeon, kPortable;

// The best table for this CPU, or the portable one under EDGELLM_KERNELS=portable.
const Kernels& select_kernels();

}  // namespace edgellm::cpu
