// Rows of a table in any weight format. It reads Linear's layout, so a tied table is stored once.
#include <cstring>

#include "ops/operands.h"
#include "ops/ops.h"

namespace edgellm {
namespace {

using cpu::Format;
using cpu::kBlock;
using cpu::kTileRows;

struct Embedding : Kernel {
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t rows, width;

  explicit Embedding(const Attributes& attributes)
      : rows(attributes.size("rows")), width(attributes.size("width")) {}

  void read_quantized(const cpu::Matrix& table, int64_t row, float* out) const {
    const int64_t bits = cpu::bits_of(table.format);
    const int64_t blocks = cpu::ceil_div(width, kBlock), lane = row % kTileRows;
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t tile = row / kTileRows * blocks + block;
      const uint8_t* codes = static_cast<const uint8_t*>(table.data) + tile * bits * 64 + lane * 4;
      float scale;
      kernels.widen(table.scales + tile * kTileRows + lane, 1, &scale);
      for (int64_t i = 0; i < std::min(kBlock, width - block * kBlock); ++i) {
        const int64_t byte = bits == 8 ? i : i / 2;
        const int stored = codes[byte / 4 * 64 + byte % 4];
        int code = bits == 8 ? stored : stored >> (i % 2 * 4) & 15;
        if (bits == 5) code |= (codes[4 * 64 + byte % 4] >> (i / 8 * 2 + i % 2) & 1) << 4;
        out[block * kBlock + i] = scale * static_cast<float>(code - (1 << (bits - 1)));
      }
    }
  }

  void run(const Context& context) const override {
    const Tensor ids = context.input(0);
    const cpu::Matrix table = checked_matrix(context.input(1), context.input(2), rows, width);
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
          kernels.widen(static_cast<const cpu::Half*>(table.data) + id[i] * width, width, out);
        } else {
          read_quantized(table, id[i], out);
        }
      }
    });
  }
};

}  // namespace

const OpDefinition kEmbedding{
    "Embedding", {Type::Int64, Type::Any, Type::Half}, 2, {Type::Float}, create_kernel<Embedding>};

}  // namespace edgellm
