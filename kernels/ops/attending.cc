#include "ops/attending.h"

#include <cmath>

#include "ops/operands.h"

namespace edgellm {
namespace {

// From this many queries on one KV head, it pays to put queries in the vector lanes. It pays
// sooner when they all see the same keys.
constexpr int64_t kManyQueries = 16, kManyAlike = 6;

// Queries of one KV head, numbered token * group + head in the group, and the keys they read.
struct Task {
  int64_t kv_head;
  cpu::Range queries, positions;
  int64_t partial;  // offset of its partial results, or -1 where it writes the output itself
};

// Prefill splits the queries among tasks. Decode has too few, so it splits the keys.
// Neither split depends on the thread count, and so neither does the result.
int64_t plan(const Queries& all, int64_t queries_per_block, std::vector<Task>& tasks) {
  const int64_t group = all.heads / all.kv_heads, *last = all.last;
  int64_t partials = 0;
  for (int64_t begin = 0, end = 0; begin < all.tokens; begin = end) {
    for (++end; end < all.tokens && all.sequence[end] == all.sequence[begin] &&
                (last[end] == last[end - 1] || last[end] == last[end - 1] + 1);) {
      ++end;
    }
    const int64_t enough = last[begin] == last[end - 1] ? kManyAlike : kManyQueries;
    const bool many = end - begin > 1 && (end - begin) * group >= enough;
    const int64_t step = many ? queries_per_block : group;
    for (int64_t head = 0; head < all.kv_heads; ++head) {
      for (int64_t query = begin * group; query < end * group; query += step) {
        const cpu::Range queries{query, std::min(query + step, end * group)};
        const cpu::Range seen{
            all.window ? std::max<int64_t>(0, last[query / group] - all.window + 1) : 0,
            last[(queries.end - 1) / group] + 1};
        if (many) {
          tasks.push_back({head, queries, seen, -1});
          continue;
        }
        for (int64_t at = seen.begin; at < seen.end; at += cpu::kSpan) {
          tasks.push_back({head, queries, {at, std::min(at + cpu::kSpan, seen.end)}, partials});
          partials += group * cpu::partial_size(all.size);
        }
      }
    }
  }
  return partials;
}

// Joins the softmaxes of the `spans` that one query was split into.
void merge(const float* partial, int64_t spans, int64_t stride, int64_t size, float* out) {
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

}  // namespace

void attend_all(const Context& context, const cpu::Kernels& kernels, const Queries& queries,
                const HeadOf& head_of, float* y) {
  const int64_t size = queries.size, width = queries.heads * size;
  const int64_t group = queries.heads / queries.kv_heads;
  std::vector<Task> tasks;
  float* partials = scratch<struct Partials>(plan(queries, kernels.queries_per_block, tasks));
  context.parallel(tasks.size(), [&](int64_t index) {
    const Task& task = tasks[index];
    const int64_t token = task.queries.begin / group;
    const cpu::HeadGroup head = head_of(queries.sequence[token], task.kv_head);
    float* memory = scratch<Task>(cpu::attention_scratch(size));
    if (task.partial < 0) {
      float* out = y + task.kv_head * group * size;
      kernels.attend_block(head, task.queries, task.positions, out, width, memory);
    } else {
      kernels.attend_span(head, token, task.positions, partials + task.partial, memory);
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

cpu::Relative checked_relative(const Tensor& buckets, const Tensor& query_gains,
                               const Tensor& key_gains, const Queries& queries,
                               const int64_t* places) {
  if (!buckets && !query_gains && !key_gains) return {};
  const int64_t distances = buckets.shape[0], count = query_gains.shape[1] / queries.heads;
  const int64_t width = count * queries.heads;
  require(buckets.rank == 1 && distances % 2, "there must be a bucket for each distance");
  require(query_gains.has_shape({1, width}) || query_gains.has_shape({queries.tokens, width}),
          "the queries' gains have the wrong shape");
  require(!key_gains || key_gains.has_shape({queries.tokens, width}),
          "the keys' gains have the wrong shape");
  int32_t* whole = scratch<cpu::Relative, int32_t>(distances);
  for (int64_t i = 0; i < distances; ++i) {
    const double bucket = buckets.as<float>()[i];
    require(bucket >= 0 && bucket < std::min<double>(count, INT32_MAX), "a bucket is out of range");
    whole[i] = static_cast<int32_t>(bucket);
  }
  return {whole,
          distances / 2,
          count,
          places,
          {query_gains.as<float>(), query_gains.shape[0] == 1 ? 0 : width},
          {key_gains.as<float>(), width}};
}

cpu::Relative part_of(cpu::Relative all, int64_t head, int64_t key) {
  if (all.queries.data) all.queries.data += head * all.count;
  if (all.keys.data) all.keys.data += key * all.keys.stride + head * all.count;
  return all;
}

}  // namespace edgellm
