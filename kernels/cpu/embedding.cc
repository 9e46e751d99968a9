// Rows of a table in any weight format. It reads Linear's layout, so a tied table is stored once.
#include <cstring>

#include "cpu/ops.h"

namespace edgellm {
namespace {

struct Embedding : Kernel {
  using Op = schema::Embedding;
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t rows, width;

  explicit Embedding(const Attributes& attributes)
      : rows(attributes[Op::rows]), width(attributes[Op::width]) {}

  template <int Bits>
  void read_quantized(const Matrix& table, int64_t row, float* out) const {
    const int64_t blocks = ceil_div(width, kBlock), lane = row % kTileRows;
    const int64_t first = row / kTileRows * blocks;
    Half* halves = scratch<Embedding, Half>(blocks);
    float* scales = scratch<Embedding>(blocks);
    for (int64_t i = 0; i < blocks; ++i) halves[i] = table.scales[(first + i) * kTileRows + lane];
    kernels.widen(halves, blocks, scales);
    for (int64_t block = 0; block < blocks; ++block) {
      const uint8_t* tile = static_cast<const uint8_t*>(table.data) + (first + block) * Bits * 64;
      uint8_t bytes[4 * Bits];
      for (int i = 0; i < Bits; ++i) std::memcpy(bytes + 4 * i, tile + i * 64 + lane * 4, 4);
      float values[kBlock];
      for (int i = 0; i < kBlock; ++i) {
        int code = Bits == 8 ? bytes[i] : bytes[i / 2] >> (i % 2 * 4) & 15;
        if constexpr (Bits == 5) code |= (bytes[16 + i / 2 % 4] >> (i / 8 * 2 + i % 2) & 1) << 4;
        values[i] = scales[block] * static_cast<float>(code - (1 << (Bits - 1)));
      }
      std::copy_n(values, std::min(kBlock, width - block * kBlock), out + block * kBlock);
    }
  }

  void run(const Context& context) const override {
    const Tensor ids = context.input(Op::ids);
    const Matrix table =
        checked_matrix(context.input(Op::weight), context.input(Op::scales), rows, width);
    require(ids.rank == 1, "ids must be a vector");
    const int64_t* id = ids.as<int64_t>();
    for (int64_t i = 0; i < ids.shape[0]; ++i) {
      require(id[i] >= 0 && id[i] < rows, "an id is outside the table");
    }
    float* y = static_cast<float*>(context.output(0, {ids.shape[0], width}));
    context.parallel_ranges(ids.shape[0], 16, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        float* out = y + i * width;
        if (table.format == Format::Fp32) {
          std::memcpy(out, static_cast<const float*>(table.data) + id[i] * width, width * 4);
        } else if (table.format == Format::Fp16) {
          kernels.widen(static_cast<const Half*>(table.data) + id[i] * width, width, out);
        } else if (table.format == Format::Int8) {
          read_quantized<8>(table, id[i], out);
        } else if (table.format == Format::Int5) {
          read_quantized<5>(table, id[i], out);
        } else {
          read_quantized<4>(table, id[i], out);
        }
      }
    });
  }
};

}  // namespace

const OpDefinition kEmbedding = define<Embedding>();

}  // namespace edgellm
