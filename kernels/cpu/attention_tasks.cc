#include "cpu/attention_tasks.h"

#include "ops/operands.h"

namespace edgellm {
namespace {

// A step with few queries and many keys splits the keys among tasks. Any other splits the queries.
constexpr int64_t kFewQueries = 32;
// Queries in a task share the work of packing keys, so tasks shrink only until there are enough.
constexpr int64_t kTasksPerThread = 4, kLeastQueries = 48;
constexpr int64_t kValuesPerTask = 48 * 1024;  // of its queries, which stay in L2 with their sums
// Multiply-adds that are done sooner than another thread could be woken.
constexpr int64_t kTinyWork = 24 * 1024;

// Queries of one KV head, numbered token * group + head in the group, and the keys they read.
struct Task {
  int64_t kv_head;
  cpu::Range queries, positions;
  int64_t partials;  // where it leaves one for each span and query, or -1 if it has all the keys

  int64_t count() const { return queries.end - queries.begin; }
  int64_t spans() const {
    return ceil_div(positions.end, cpu::kSpan) - positions.begin / cpu::kSpan;
  }
};

struct Plan {
  std::vector<Task> tasks, merges;  // a merge covers the tasks that share its queries
  int64_t partials = 0, work = 0, enough;

  Plan(const Queries& all, int64_t threads) : enough(kTasksPerThread * threads) {
    const int64_t group = all.heads / all.kv_heads, *last = all.last;
    const int64_t in_l2 =
        std::clamp(kValuesPerTask / all.size / 6 * 6, kLeastQueries, cpu::kMostQueries);
    const int64_t most =
        std::clamp(round_up(all.tokens * all.heads / enough, 6), kLeastQueries, in_l2);
    for (int64_t begin = 0, end = 0; begin < all.tokens; begin = end) {
      for (++end; end < all.tokens && all.sequence[end] == all.sequence[begin] &&
                  (last[end] == last[end - 1] || last[end] == last[end - 1] + 1);) {
        ++end;
      }
      const int64_t count = (end - begin) * group;
      for (int64_t head = 0; head < all.kv_heads; ++head) {
        for (int64_t query = begin * group; query < end * group; query += most) {
          const cpu::Range queries{query, std::min(query + most, end * group)};
          const cpu::Range seen{
              all.window ? std::max<int64_t>(0, last[query / group] - all.window + 1) : 0,
              last[(queries.end - 1) / group] + 1};
          work += (queries.end - queries.begin) * (seen.end - seen.begin) * all.size;
          if (count <= kFewQueries && seen.end - seen.begin > cpu::kSpan) {
            split({head, queries, seen, partials}, all);
          } else {
            tasks.push_back({head, queries, seen, -1});
          }
        }
      }
    }
  }

  void split(const Task& whole, const Queries& all) {
    merges.push_back(whole);
    const int64_t length = cpu::kSpan * ceil_div(whole.spans() * all.kv_heads, 2 * enough);
    for (int64_t at = whole.positions.begin, end; at < whole.positions.end; at = end) {
      end = std::min(whole.positions.end, (at / length + 1) * length);
      tasks.push_back({whole.kv_head, whole.queries, {at, end}, partials});
      partials += tasks.back().spans() * whole.count() * cpu::partial_size(all.size);
    }
  }
};

}  // namespace

void attend_all(const Context& context, const cpu::Kernels& kernels, const Queries& queries,
                const HeadOf& head_of, float* y) {
  const int64_t size = queries.size, stride = cpu::partial_size(size);
  const int64_t group = queries.heads / queries.kv_heads;
  const Plan plan(queries, context.threads());
  float* shared = scratch<Plan>(plan.partials);

  auto finish = [&](const Task& task, float* partials, int64_t spans) {
    int64_t token = task.queries.begin / group, member = task.queries.begin % group;
    for (int64_t i = 0; i < task.count(); ++i) {
      kernels.finish_partials(partials + i * stride, spans, task.count() * stride, size,
                              y + (token * queries.heads + task.kv_head * group + member) * size);
      if (++member == group) member = 0, ++token;
    }
  };
  const int64_t tasks = plan.tasks.size();
  context.parallel_ranges(
      tasks, plan.work < kTinyWork ? tasks + 1 : 1, [&](int64_t i, int64_t end) {
        for (; i < end; ++i) {
          const Task& task = plan.tasks[i];
          const bool whole = task.partials < 0;
          float* partials = whole ? scratch<Task>(task.count() * stride) : shared + task.partials;
          kernels.start_partials(partials, task.count() * (whole ? 1 : task.spans()), size);
          kernels.attend(head_of(queries.sequence[task.queries.begin / group], task.kv_head),
                         task.queries, task.positions, partials, whole ? 0 : task.count() * stride,
                         scratch<Queries>(cpu::attention_scratch(size, task.count())));
          if (whole) finish(task, partials, 1);
        }
      });
  for (const Task& merge : plan.merges) finish(merge, shared + merge.partials, merge.spans());
}

cpu::RelativeBias checked_bias(const Tensor& buckets, const Tensor& query_bias,
                               const Tensor& key_bias, const Queries& queries,
                               const int64_t* query_positions) {
  if (!buckets && !query_bias && !key_bias) return {};
  const int64_t distances = buckets.shape[0], count = query_bias.shape[1] / queries.heads;
  const int64_t width = count * queries.heads;
  require(buckets.rank == 1 && distances % 2, "there must be a bucket for each distance");
  require(query_bias.has_shape({1, width}) || query_bias.has_shape({queries.tokens, width}),
          "the queries' bias has the wrong shape");
  require(!key_bias || key_bias.has_shape({queries.tokens, width}),
          "the keys' bias has the wrong shape");
  int32_t* whole = scratch<cpu::RelativeBias, int32_t>(distances);
  for (int64_t i = 0; i < distances; ++i) {
    const double bucket = buckets.as<float>()[i];
    require(bucket >= 0 && bucket < std::min<double>(count, INT32_MAX), "a bucket is out of range");
    whole[i] = static_cast<int32_t>(bucket);
  }
  return {whole,
          distances / 2,
          count,
          query_positions,
          {query_bias.as<float>(), query_bias.shape[0] == 1 ? 0 : width},
          {key_bias.as<float>(), width}};
}

cpu::RelativeBias part_of(cpu::RelativeBias all, int64_t head, int64_t key) {
  if (all.queries.data) all.queries.data += head * all.count;
  if (all.keys.data) all.keys.data += key * all.keys.stride + head * all.count;
  return all;
}

}  // namespace edgellm
