// The checked arguments that every target's kernels take.
#pragma once

#include <cstdint>

namespace edgellm {

using Half = uint16_t;

constexpr int64_t kTileRows = 16;  // weight rows (outputs) in a tile
constexpr int64_t kBlock = 32;     // inputs that share a scale

// Static, so that the linker cannot pick a copy compiled for another instruction set.
static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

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
  bool coarse = false;  // whether INT8 weights meet Int8Blocks
};

static constexpr int64_t bits_of(Format format) { return static_cast<int64_t>(format); }

// An RMS norm, or a layer norm if it is `centered`. Without a weight, there is none.
struct Norm {
  const float* weight;
  float epsilon;
  bool centered = false;
  const float* bias = nullptr;
};

// cos and sin are [tokens, pairs]. Value i of a head pairs with value i + pairs.
struct Rotation {
  const float *cos, *sin;
  int64_t pairs;
};

// A cache entry is one head of one token. An Int8 entry ends with an exponent for each block.
enum class EntryType { Fp32, Fp16, Int8 };

static constexpr int64_t entry_size(EntryType type, int64_t head_size) {
  return head_size + (type == EntryType::Int8 ? ceil_div(head_size, kBlock) : 0);
}

static constexpr int64_t value_bytes(EntryType type) {
  return type == EntryType::Int8 ? 1 : type == EntryType::Fp16 ? 2 : 4;
}

// The tokens of a step, for an op that keeps a fixed state in each slot.
struct RecurrentStep {
  Rows x;
  int64_t tokens, channels, slot_count;
  const int64_t *slots, *positions;
  float *y, *state;
};

// The state is [past, channels] and the taps [past + 1, channels], both oldest first.
struct ConvArgs {
  RecurrentStep step;
  const float *taps, *bias;
  int64_t past;
  Gate activation;
};

// The state is [channels, size]. `a` is [heads, size], or [heads] under `one_decay`.
struct ScanArgs {
  RecurrentStep step;
  Rows b, c, steps, gate;
  const float *a, *step_bias, *skip;
  int64_t heads, groups, size;
  bool one_decay;
  float low, high;
};

// A channel's system is its poles, c, b, `rank` vectors to add and as many to read. Each, like
// its state, is the real parts of its modes and then the imaginary ones.
struct ModalScanArgs {
  RecurrentStep step;
  const float* system;
  int64_t modes, rank;
};

// Each token's `top` experts. `up` and `down` stack all `count` of them.
struct MoeArgs {
  const float* x;
  int64_t tokens, hidden, top;
  const int64_t* expert_ids;
  const float *routing_weights, *norm, *residual;
  Matrix up, down;
  int64_t count, inner;
  Gate activation;
  bool gated;
  float epsilon;
  float* y;
};

}  // namespace edgellm
