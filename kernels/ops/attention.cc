// Causal attention of each token over the cells of its slot. It only reads the cache.
#include <cmath>

#include "ops/operands.h"
#include "ops/ops.h"

namespace edgellm {
namespace {

// From this many queries on one KV head, it pays to put queries in the vector lanes.
constexpr int64_t kManyQueries = 16;

// Queries of one KV head, numbered token * group + head in the group, and the keys they read.
struct Task {
  int64_t kv_head;
  cpu::Range queries, positions;
  int64_t partial;  // offset of its partial results, or -1 where it writes the output itself
};

struct Attention : Kernel {
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t heads, query_offset, window;
  float scale;

  explicit Attention(const Attributes& attributes)
      : heads(attributes.size("heads")),
        query_offset(attributes.size("query_offset")),
        window(attributes.size("window")),
        scale(attributes.real("scale")) {}

  cpu::Range visible(int64_t first_position, int64_t last_position) const {
    return {window ? std::max<int64_t>(0, first_position - window + 1) : 0, last_position + 1};
  }

  // Prefill splits the queries among tasks. Decode has too few, so it splits the keys.
  // Neither split depends on the thread count, and so neither does the result.
  int64_t plan(const Tokens& tokens, const Cache& cache, std::vector<Task>& tasks) const {
    const int64_t group = heads / cache.heads;
    const int64_t* position = tokens.position;
    int64_t partials = 0;
    for (int64_t begin = 0, end = 0; begin < tokens.count; begin = end) {
      for (++end; end < tokens.count && tokens.slot[end] == tokens.slot[begin] &&
                  position[end] == position[end - 1] + 1;) {
        ++end;
      }
      const bool many = end - begin > 1 && (end - begin) * group >= kManyQueries;
      const int64_t step = many ? kernels.queries_per_block : group;
      for (int64_t head = 0; head < cache.heads; ++head) {
        for (int64_t query = begin * group; query < end * group; query += step) {
          const cpu::Range queries{query, std::min(query + step, end * group)};
          const cpu::Range seen =
              visible(position[query / group], position[(queries.end - 1) / group]);
          if (many) {
            tasks.push_back({head, queries, seen, -1});
            continue;
          }
          for (int64_t at = seen.begin; at < seen.end; at += cpu::kSpan) {
            tasks.push_back({head, queries, {at, std::min(at + cpu::kSpan, seen.end)}, partials});
            partials += group * cpu::partial_size(cache.head_size);
          }
        }
      }
    }
    return partials;
  }

  // Joins the softmaxes of the `spans` that one query was split into.
  static void merge(const float* partial, int64_t spans, int64_t stride, int64_t size, float* out) {
    float peak = -INFINITY, total = 0;
    for (int64_t span = 0; span < spans; ++span) peak = std::max(peak, partial[span * stride]);
    std::fill_n(out, size, 0.0f);
    for (int64_t span = 0; span < spans; ++span, partial += stride) {
      const float weight = std::exp(partial[0] - peak);
      total += weight * partial[1];
      for (int64_t i = 0; i < size; ++i) out[i] += weight * partial[2 + i];
    }
    for (int64_t i = 0; i < size; ++i) out[i] /= total;
  }

  void run(const Context& context) const override {
    const Tensor keys = context.input(1), values = context.input(2);
    const Cache cache(keys, values);
    const Tokens tokens(context.input(3), context.input(4), context.input(5), context.input(6),
                        cache);
    require(heads > 0 && heads % cache.heads == 0, "heads must be a multiple of the KV heads");
    for (int64_t token = 0; token < tokens.count; ++token) {
      const cpu::Range seen = visible(tokens.position[token], tokens.position[token]);
      require(seen.end - seen.begin <= cache.capacity, "a token sees more than the cache holds");
    }
    const int64_t size = cache.head_size, width = heads * size, group = heads / cache.heads;
    const cpu::Rows q = checked_columns(context.input(0), tokens.count, query_offset, width);
    float* y = static_cast<float*>(context.output(0, {tokens.count, width}));

    std::vector<Task> tasks;
    float* partials = scratch<struct Partials>(plan(tokens, cache, tasks));
    context.parallel(tasks.size(), [&](int64_t index) {
      const Task& task = tasks[index];
      const int64_t slot = tokens.slot[task.queries.begin / group];
      const int64_t offset = cache.byte_offset(slot, task.kv_head, 0);
      const int64_t column = task.kv_head * group * size;
      const cpu::HeadGroup head{{q.data + column, q.stride},
                                tokens.rotation,
                                tokens.position,
                                keys.as<char>() + offset,
                                values.as<char>() + offset,
                                cache.type,
                                cache.capacity,
                                size,
                                group,
                                window,
                                scale};
      float* memory = scratch<Attention>(cpu::attention_scratch(size));
      if (task.partial < 0) {
        kernels.attend_block(head, task.queries, task.positions, y + column, width, memory);
      } else {
        kernels.attend_span(head, task.queries.begin / group, task.positions,
                            partials + task.partial, memory);
      }
    });

    const int64_t stride = cpu::partial_size(size);
    for (size_t begin = 0, end = 0; begin < tasks.size(); begin = end) {
      const Task& first = tasks[begin];
      for (++end; end < tasks.size() && tasks[end].kv_head == first.kv_head &&
                  tasks[end].queries.begin == first.queries.begin;) {
        ++end;
      }
      if (first.partial < 0) continue;
      float* out = y + first.queries.begin / group * width + first.kv_head * group * size;
      for (int64_t head = 0; head < group; ++head) {
        merge(partials + first.partial + head * stride, end - begin, group * stride, size,
              out + head * size);
      }
    }
  }
};

}  // namespace

const OpDefinition kAttention{
    "Attention",
    {Type::Float, Type::Any, Type::Any, Type::Int64, Type::Int64, Type::Float, Type::Float},
    5,
    {Type::Float},
    create_kernel<Attention>};

}  // namespace edgellm
