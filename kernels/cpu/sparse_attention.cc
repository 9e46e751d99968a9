// Each token attends to the runs of entries that it lists, and returns the log-sum-exp.
#include <cmath>
#include <cstring>

#include "cpu/ops.h"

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

  void add(cpu::HeadGroup head, cpu::Range entries) {
    // A bias belongs to a key's place in the list, which the kernel reads as its distance from this
    // place.
    const int64_t place = entries.begin - taken_;
    head.relative.query_positions = &place;
    for (int64_t first = 0; first < group_; first += cpu::kMostQueries) {
      const int64_t end = std::min(group_, first + cpu::kMostQueries);
      kernels_.attend(head, {first, end}, entries, partials_ + first * cpu::partial_size(size_), 0,
                      scratch<Softmax>(cpu::attention_scratch(size_, end - first)));
    }
    taken_ += entries.end - entries.begin;
  }

  void finish(float* y, float* log_sums) const {
    if (!taken_) {
      std::fill_n(y, group_ * size_, 0.0f);
      std::fill_n(log_sums, group_, kNoWeight);
    }
    for (int64_t h = 0; taken_ && h < group_; ++h) {
      float* partial = partials_ + h * cpu::partial_size(size_);
      kernels_.finish_partials(partial, 1, 0, size_, y + h * size_);
      log_sums[h] = partial[cpu::partial_peak(size_)] * std::log(2.0f) +
                    std::log(partial[cpu::partial_total(size_)]);
    }
  }

 private:
  const cpu::Kernels& kernels_;
  int64_t group_, size_, taken_ = 0;
  float* partials_;
};

void attend_runs(const cpu::HeadGroup& head, int64_t entry_bytes, const int64_t* run_starts,
                 const int64_t* run_lengths, int64_t runs, Softmax& softmax) {
  cpu::HeadGroup copied = head;
  char* keys = scratch<struct Copies, char>(2 * cpu::kSpan * entry_bytes);
  char* values = head.values == head.keys ? keys : keys + cpu::kSpan * entry_bytes;
  copied.keys = keys, copied.values = values, copied.capacity = cpu::kSpan;
  int64_t waiting = 0;
  auto flush = [&] {
    if (waiting) softmax.add(copied, {0, waiting});
    waiting = 0;
  };
  for (int64_t run = 0; run < runs; ++run) {
    const int64_t end = run_starts[run] + run_lengths[run];
    if (run_lengths[run] >= kLongRun) {
      flush();
      softmax.add(head, {run_starts[run], end});
      continue;
    }
    for (int64_t at = run_starts[run]; at < end; ++at) {
      const int64_t from = at % head.capacity * entry_bytes, to = waiting * entry_bytes;
      std::memcpy(keys + to, static_cast<const char*>(head.keys) + from, entry_bytes);
      if (values != keys) {
        std::memcpy(values + to, static_cast<const char*>(head.values) + from, entry_bytes);
      }
      if (++waiting == cpu::kSpan) flush();
    }
  }
  flush();
}

struct SparseAttention : Kernel {
  using Op = schema::SparseAttention;
  const cpu::Kernels& kernels = cpu::select_kernels();
  float scale;

  explicit SparseAttention(const Attributes& attributes) : scale(attributes[Op::scale]) {}

  void run(const Context& context) const override {
    const Tensor q = context.input(Op::q), keys = context.input(Op::keys),
                 values = context.input(Op::values), slots = context.input(Op::slots),
                 run_starts = context.input(Op::run_starts),
                 run_lengths = context.input(Op::run_lengths),
                 attention_bias = context.input(Op::attention_bias);
    const Cache cache(keys, values);
    const int64_t tokens = q.shape[0], width = q.shape[1], size = cache.head_size;
    const int64_t sets = run_starts.shape[1], runs = run_starts.shape[2], heads = width / size;
    require(q.rank == 2 && width > 0 && width % (cache.heads * size) == 0,
            "heads must be a multiple of the KV heads");
    require(slots.has_shape({tokens}) && run_starts.has_shape({tokens, sets, runs}) &&
                run_lengths.has_shape({tokens, sets, runs}) && sets > 0 && cache.heads % sets == 0,
            "each token needs a slot, and runs for each set of KV heads");
    const int64_t bias_count = attention_bias ? attention_bias.shape[1] / heads : 0;
    require(!attention_bias ||
                (attention_bias.has_shape({tokens, heads * bias_count}) && bias_count <= INT32_MAX),
            "the bias has the wrong shape");
    const int64_t *slot = slots.as<int64_t>(), *first = run_starts.as<int64_t>(),
                  *count = run_lengths.as<int64_t>();
    for (int64_t list = 0; list < tokens * sets; ++list) {
      require(slot[list / sets] >= 0 && slot[list / sets] < cache.slots, "a slot is out of range");
      int64_t total = 0;
      for (int64_t i = list * runs; i < (list + 1) * runs; ++i) {
        require(
            first[i] >= 0 && first[i] <= INT32_MAX && count[i] >= 0 && count[i] <= cache.capacity,
            "a run is out of range");
        total += count[i];
      }
      require(!attention_bias || total <= bias_count,
              "a token has more entries than its bias covers");
    }

    int32_t* order = scratch<SparseAttention, int32_t>(bias_count + 1);
    for (int64_t i = 0; i <= bias_count; ++i) order[i] = static_cast<int32_t>(bias_count - i);
    float* y = static_cast<float*>(context.output(0, {tokens, width}));
    float* log_sums = static_cast<float*>(context.output(1, {tokens, heads}));
    const int64_t group = heads / cache.heads;
    // Heads go slowest, so that neighbouring tokens find their keys in the processor's cache.
    const int64_t per_task = std::max<int64_t>(1, 256 / (group * size));
    context.parallel_ranges(cache.heads * tokens, per_task, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t kv_head = index / tokens, token = index % tokens;
        const int64_t offset = cache.byte_offset(slot[token], kv_head, 0);
        const int64_t first_head = token * heads + kv_head * group;
        const int64_t list = (token * sets + kv_head * sets / cache.heads) * runs;
        cpu::RelativeBias relative{};
        if (attention_bias) {
          relative = {order,
                      bias_count,
                      bias_count,
                      nullptr,
                      {attention_bias.as<float>() + first_head * bias_count, 0},
                      {}};
        }
        const cpu::HeadGroup head{{q.as<float>() + first_head * size, 0},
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
                                  cache.entry_size,
                                  relative};
        Softmax softmax(kernels, head);
        attend_runs(head, cache.entry_size * cache.value_bytes, first + list, count + list, runs,
                    softmax);
        softmax.finish(y + first_head * size, log_sums + first_head);
      }
    });
  }
};

}  // namespace

const OpDefinition kSparseAttention = define<SparseAttention>();

}  // namespace edgellm
