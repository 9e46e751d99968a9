// Replacements for two kinds of stock operator, whose last bits depend on how many tokens a step
// has.
#include "cpu/ops.h"

namespace edgellm {
namespace {

constexpr int64_t kValuesPerTask = 8192, kRowsPerTask = 48;

struct Elementwise : Kernel {
  using Op = schema::Elementwise;
  const cpu::Kernels& kernels = cpu::select_kernels();
  cpu::Function function;

  explicit Elementwise(const Attributes& attributes)
      : function(static_cast<cpu::Function>(attributes[Op::function])) {
    require(function <= cpu::Function::GeluTanh, "unknown function");
  }

  void run(const Context& context) const override {
    const Tensor x = context.input(Op::x);
    float* y = static_cast<float*>(context.output(0, x.shape, x.rank));
    int64_t count = 1;
    for (size_t axis = 0; axis < x.rank; ++axis) count *= x.shape[axis];
    context.parallel_ranges(count, kValuesPerTask, [&](int64_t begin, int64_t end) {
      kernels.apply(function, x.as<float>() + begin, end - begin, y + begin);
    });
  }
};

// [..., rows, depth] times [depth, width], or times as many matrices of that shape.
struct BatchMatmul : Kernel {
  using Op = schema::BatchMatmul;
  const cpu::Kernels& kernels = cpu::select_kernels();

  explicit BatchMatmul(const Attributes&) {}

  void run(const Context& context) const override {
    const Tensor a = context.input(Op::a), b = context.input(Op::b);
    require(a.rank >= 2 && (b.rank == 2 || b.rank == a.rank), "the ranks disagree");
    const int64_t depth = a.shape[a.rank - 1], width = b.shape[b.rank - 1];
    require(b.shape[b.rank - 2] == depth && std::equal(b.shape, b.shape + b.rank - 2, a.shape),
            "the sizes disagree");
    Tensor result = a;
    result.shape[a.rank - 1] = width;
    float* y = static_cast<float*>(context.output(0, result.shape, result.rank));
    if (std::count(result.shape, result.shape + result.rank, 0)) return;
    int64_t batch = 1, rows = 1;
    for (size_t axis = 0; axis + 1 < a.rank; ++axis)
      (axis + 2 < b.rank ? batch : rows) *= a.shape[axis];
    const int64_t runs = ceil_div(rows, kRowsPerTask);
    const int64_t work = std::min(rows, kRowsPerTask) * depth * width;
    const int64_t grain = ceil_div(16 * kValuesPerTask, work + 1);
    context.parallel_ranges(batch * runs, grain, [&](int64_t task, int64_t end) {
      for (; task < end; ++task) {
        const int64_t matrix = task / runs, row = task % runs * kRowsPerTask;
        const int64_t first = matrix * rows + row;
        kernels.batch_matmul(a.as<float>() + first * depth, b.as<float>() + matrix * depth * width,
                             std::min(kRowsPerTask, rows - row), depth, width, y + first * width,
                             scratch<BatchMatmul>(cpu::batch_matmul_scratch(depth)));
      }
    });
  }
};

}  // namespace

const OpDefinition kElementwise = define<Elementwise>();
const OpDefinition kBatchMatmul = define<BatchMatmul>();

}  // namespace edgellm
