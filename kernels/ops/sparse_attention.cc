// Each token attends to the runs of cells that it lists, and gives the log of its softmax's total.
#include <cmath>
#include <cstring>

#include "ops/operands.h"
#include "ops/ops.h"

namespace edgellm {
namespace {

constexpr float kNoWeight = -1e30f;
// A shorter run is copied beside others, since each span costs a pass over the queries.
constexpr int64_t kLongRun = 32;

// The softmax of one token's query heads on one KV head, taken a run of keys at a time.
class Softmax {
 public:
  Softmax(const cpu::Kernels& kernels, const cpu::HeadGroup& head)
      : kernels_(kernels),
        group_(head.group),
        size_(head.size),
        partials_(scratch<struct Partials>(group_ * cpu::partial_size(size_))) {
    kernels.start_partials(partials_, group_, size_);
  }

  void add(cpu::HeadGroup head, cpu::Range cells) {
    // A gain belongs to a key's turn, which the kernel reads as its distance from this place.
    const int64_t place = cells.begin - taken_;
    head.relative.places = &place;
    for (int64_t first = 0; first < group_; first += cpu::kMostQueries) {
      const int64_t end = std::min(group_, first + cpu::kMostQueries);
      kernels_.attend(head, {first, end}, cells, partials_ + first * cpu::partial_size(size_), 0,
                      scratch<Softmax>(cpu::attention_scratch(size_, end - first)));
    }
    taken_ += cells.end - cells.begin;
  }

  void finish(float* y, float* log_totals) const {
    if (!taken_) {
      std::fill_n(y, group_ * size_, 0.0f);
      std::fill_n(log_totals, group_, kNoWeight);
    }
    for (int64_t h = 0; taken_ && h < group_; ++h) {
      float* partial = partials_ + h * cpu::partial_size(size_);
      kernels_.finish_partials(partial, 1, 0, size_, y + h * size_);
      log_totals[h] = partial[cpu::partial_peak(size_)] * std::log(2.0f) +
                      std::log(partial[cpu::partial_total(size_)]);
    }
  }

 private:
  const cpu::Kernels& kernels_;
  int64_t group_, size_, taken_ = 0;
  float* partials_;
};

void attend_runs(const cpu::HeadGroup& head, int64_t cell_bytes, const int64_t* firsts,
                 const int64_t* counts, int64_t runs, Softmax& softmax) {
  cpu::HeadGroup copied = head;
  char* keys = scratch<struct Copies, char>(2 * cpu::kSpan * cell_bytes);
  char* values = head.values == head.keys ? keys : keys + cpu::kSpan * cell_bytes;
  copied.keys = keys, copied.values = values, copied.capacity = cpu::kSpan;
  int64_t waiting = 0;
  auto flush = [&] {
    if (waiting) softmax.add(copied, {0, waiting});
    waiting = 0;
  };
  for (int64_t run = 0; run < runs; ++run) {
    const int64_t end = firsts[run] + counts[run];
    if (counts[run] >= kLongRun) {
      flush();
      softmax.add(head, {firsts[run], end});
      continue;
    }
    for (int64_t at = firsts[run]; at < end; ++at) {
      const int64_t from = at % head.capacity * cell_bytes, to = waiting * cell_bytes;
      std::memcpy(keys + to, static_cast<const char*>(head.keys) + from, cell_bytes);
      if (values != keys) {
        std::memcpy(values + to, static_cast<const char*>(head.values) + from, cell_bytes);
      }
      if (++waiting == cpu::kSpan) flush();
    }
  }
  flush();
}

struct SparseAttention : Kernel {
  const cpu::Kernels& kernels = cpu::select_kernels();
  float scale;

  explicit SparseAttention(const Attributes& attributes) : scale(attributes.real("scale")) {}

  void run(const Context& context) const override {
    const Tensor q = context.input(0), keys = context.input(1), values = context.input(2),
                 slots = context.input(3), firsts = context.input(4), counts = context.input(5),
                 gains = context.input(6);
    const Cache cache(keys, values);
    const int64_t tokens = q.shape[0], width = q.shape[1], size = cache.head_size;
    const int64_t sets = firsts.shape[1], runs = firsts.shape[2], heads = width / size;
    require(q.rank == 2 && width > 0 && width % (cache.heads * size) == 0,
            "heads must be a multiple of the KV heads");
    require(slots.has_shape({tokens}) && firsts.has_shape({tokens, sets, runs}) &&
                counts.has_shape({tokens, sets, runs}) && sets > 0 && cache.heads % sets == 0,
            "each token needs a slot, and runs for each set of KV heads");
    const int64_t gained = gains ? gains.shape[1] / heads : 0;
    require(!gains || (gains.has_shape({tokens, heads * gained}) && gained <= INT32_MAX),
            "the gains have the wrong shape");
    const int64_t *slot = slots.as<int64_t>(), *first = firsts.as<int64_t>(),
                  *count = counts.as<int64_t>();
    for (int64_t list = 0; list < tokens * sets; ++list) {
      require(slot[list / sets] >= 0 && slot[list / sets] < cache.slots, "a slot is out of range");
      int64_t total = 0;
      for (int64_t i = list * runs; i < (list + 1) * runs; ++i) {
        require(
            first[i] >= 0 && first[i] <= INT32_MAX && count[i] >= 0 && count[i] <= cache.capacity,
            "a run is out of range");
        total += count[i];
      }
      require(!gains || total <= gained, "a token has more cells than gains");
    }

    int32_t* turns = scratch<SparseAttention, int32_t>(gained + 1);
    for (int64_t i = 0; i <= gained; ++i) turns[i] = static_cast<int32_t>(gained - i);
    float* y = static_cast<float*>(context.output(0, {tokens, width}));
    float* totals = static_cast<float*>(context.output(1, {tokens, heads}));
    const int64_t group = heads / cache.heads;
    // Heads go slowest, so that neighbouring tokens find their keys in the processor's cache.
    const int64_t per_task = std::max<int64_t>(1, 256 / (group * size));
    context.parallel_ranges(cache.heads * tokens, per_task, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t kv_head = index / tokens, token = index % tokens;
        const int64_t offset = cache.byte_offset(slot[token], kv_head, 0);
        const int64_t own = token * heads + kv_head * group;
        const int64_t list = (token * sets + kv_head * sets / cache.heads) * runs;
        cpu::Relative relative{};
        if (gains) {
          relative = {turns, gained, gained, nullptr, {gains.as<float>() + own * gained, 0}, {}};
        }
        const cpu::HeadGroup head{{q.as<float>() + own * size, 0},
                                  {},
                                  nullptr,
                                  keys.as<char>() + offset,
                                  values.as<char>() + offset,
                                  cache.type,
                                  cache.capacity,
                                  size,
                                  group,
                                  0,
                                  scale,
                                  cache.cell_size,
                                  relative};
        Softmax softmax(kernels, head);
        attend_runs(head, cache.cell_size * cache.value_bytes, first + list, count + list, runs,
                    softmax);
        softmax.finish(y + own * size, totals + own);
      }
    });
  }
};

}  // namespace

const OpDefinition kSparseAttention{
    "SparseAttention",
    {Type::Float, Type::Any, Type::Any, Type::Int64, Type::Int64, Type::Int64, Type::Float},
    6,
    {Type::Float, Type::Float},
    create_kernel<SparseAttention>};

}  // namespace edgellm
