// Attention with a running softmax: no score matrix is ever larger than one span of keys.

constexpr int kQueryVecs = 3;
constexpr int64_t kQueries = kQueryVecs * kLanes;

// How many positions from `at` lie side by side in the cache.
inline int64_t contiguous(const HeadGroup& head, int64_t at, int64_t end, int64_t most) {
  return lesser(lesser(most, end - at), head.capacity - at % head.capacity);
}

// out[r] = out[r] * keep + sum over i of a[r * row_step + i * inner_step] * b[i], where each
// out[r] and b[i] holds one value per query. Both of attention's products have this form.
template <int Count>
inline void accumulate(const float* a, int64_t row_step, int64_t inner_step, const float* b,
                       int64_t inner, const Vec* keep, float* out) {
  Vec sums[Count][kQueryVecs];
  for (int r = 0; r < Count; ++r) {
    for (int v = 0; v < kQueryVecs; ++v) {
      sums[r][v] = keep ? load(out + r * kQueries + v * kLanes) * keep[v] : Vec{};
    }
  }
  for (int64_t i = 0; i < inner; ++i, a += inner_step, b += kQueries) {
    Vec lanes[kQueryVecs];
    for (int v = 0; v < kQueryVecs; ++v) lanes[v] = load(b + v * kLanes);
    for (int r = 0; r < Count; ++r) {
      const Vec factor = splat(a[r * row_step]);
      for (int v = 0; v < kQueryVecs; ++v) sums[r][v] += factor * lanes[v];
    }
  }
  for (int r = 0; r < Count; ++r) {
    for (int v = 0; v < kQueryVecs; ++v) store(out + r * kQueries + v * kLanes, sums[r][v]);
  }
}

// Adds one query's gains for `keys` keys from position `at`, to scores that lie `step` apart.
void add_relative(const HeadGroup& head, int64_t query, int64_t at, int64_t keys, float* scores,
                  int64_t step) {
  const Relative& relative = head.relative;
  const int64_t token = query / head.group, reach = relative.reach;
  const int64_t column = query % head.group * relative.count;
  const float* own = relative.queries.data + token * relative.queries.stride + column;
  for (int64_t key = at; key < at + keys; ++key, scores += step) {
    const int64_t distance = lesser(relative.places[token] - key, reach);
    const int64_t bucket = relative.buckets[distance < -reach ? 0 : distance + reach];
    *scores += own[bucket];
    if (relative.keys.data)
      *scores += relative.keys.data[key * relative.keys.stride + column + bucket];
  }
}

// Prefill: each lane is a query, so the softmax needs no horizontal step.
void attend_block(const HeadGroup& head, Range queries, Range positions, float* y, int64_t y_stride,
                  float* scratch) {
  constexpr int64_t kKeys = 48;  // keeps keys, scores, queries and sums in L1
  const int64_t size = head.size;
  const int64_t stride = head.type == CellType::Fp32 ? head.pitch : round_up(size, kLanes);
  const int64_t count = queries.end - queries.begin;
  float *q = scratch, *sums = q + size * kQueries, *scores = sums + size * kQueries;
  float* cells = scores + kKeys * kQueries;

  // Spare lanes repeat the last query.
  Ints position[kQueryVecs];
  for (int64_t lane = 0; lane < kQueries; ++lane) {
    const int64_t query = queries.begin + lesser(lane, count - 1), token = query / head.group;
    position[lane / kLanes][lane % kLanes] = static_cast<int32_t>(head.positions[token]);
    rotate(head.q.data + token * head.q.stride + query % head.group * size, size, head.rotation,
           token, head.scale, cells);
    for (int64_t i = 0; i < size; ++i) q[i * kQueries + lane] = cells[i];
  }
  __builtin_memset(sums, 0, size * kQueries * sizeof(float));
  const int32_t window = head.window ? static_cast<int32_t>(head.window) : INT32_MAX;
  const Range seen_by_all{positions.end - window, position[0][0] + int64_t{1}};

  // A finite start keeps out NaN while a query has seen only masked keys.
  Vec peak[kQueryVecs], total[kQueryVecs] = {}, keep[kQueryVecs];
  for (Vec& lanes : peak) lanes = splat(-__FLT_MAX__);

  for (int64_t at = positions.begin, keys; at < positions.end; at += keys) {
    keys = contiguous(head, at, positions.end, kKeys);
    const float* k = as_floats(head, head.keys, at, keys, stride, cells, false);
    in_groups<4>(keys, [&](auto rows, int64_t key) {
      accumulate<rows.value>(k + key * stride, stride, 1, q, size, nullptr,
                             scores + key * kQueries);
    });
    for (int64_t lane = 0; head.relative.buckets && lane < count; ++lane) {
      add_relative(head, queries.begin + lane, at, keys, scores + lane, kQueries);
    }

    const bool masked = at < seen_by_all.begin || at + keys > seen_by_all.end;
    for (int v = 0; v < kQueryVecs; ++v) {
      float* column = scores + v * kLanes;
      Vec highest = peak[v], added = {};
      for (int64_t key = 0; key < keys; ++key) {
        Vec score = load(column + key * kQueries);
        if (masked) {
          const Ints age = position[v] - static_cast<int32_t>(at + key);
          score = (age >= 0) & (age < window) ? score : splat(-kInfinity);
          store(column + key * kQueries, score);
        }
        highest = vmax(highest, score);
      }
      for (int64_t key = 0; key < keys; ++key) {
        const Vec weight = exp_nonpositive(load(column + key * kQueries) - highest);
        store(column + key * kQueries, weight);
        added += weight;
      }
      keep[v] = exp_nonpositive(peak[v] - highest);
      total[v] = total[v] * keep[v] + added;
      peak[v] = highest;
    }

    const float* values = as_floats(head, head.values, at, keys, stride, cells, false);
    in_groups<4>(size, [&](auto rows, int64_t i) {
      accumulate<rows.value>(values + i, 1, stride, scores, keys, keep, sums + i * kQueries);
    });
  }

  for (int64_t lane = 0; lane < count; ++lane) {
    const int64_t query = queries.begin + lane;
    float* out = y + query / head.group * y_stride + query % head.group * size;
    const float inverse = 1 / total[lane / kLanes][lane % kLanes];
    for (int64_t i = 0; i < size; ++i) out[i] = sums[i * kQueries + lane] * inverse;
  }
}

// scores[h][key] = q[h] . k[key]. It may write up to a vector past `keys`.
template <int Heads, class T>
[[gnu::noinline]] void score_keys(const float* q, const T* k, int64_t keys, int64_t stride,
                                  float* scores, const T* values) {
  for (int64_t first = 0; first < keys; first += kLanes) {
    Vec products[Heads][kLanes];
    for (int lane = 0; lane < kLanes; lane += 2) {
      const int64_t even = lesser(first + lane, keys - 1) * stride;
      const int64_t odd = lesser(first + lane + 1, keys - 1) * stride;
      for (int64_t i = 0; i < 2 * stride; i += 64 / sizeof(T)) {
        prefetch(k + even + i, 2048);
        prefetch(values + even + i, 0);
      }
      Vec sums[Heads][2] = {};
      for (int64_t i = 0; i < stride; i += kLanes) {
        const Vec a = load(k + even + i), b = load(k + odd + i);
        for (int h = 0; h < Heads; ++h) {
          const Vec query = load(q + h * stride + i);
          sums[h][0] += query * a;
          sums[h][1] += query * b;
        }
      }
      for (int h = 0; h < Heads; ++h) {
        products[h][lane] = sums[h][0];
        products[h][lane + 1] = sums[h][1];
      }
    }
    for (int h = 0; h < Heads; ++h) store(scores + h * kSpan * 2 + first, sum_each(products[h]));
  }
}

// sums[h] += weights[h][key] * v[key], over all keys. The values are in the processor's cache by
// now, so memory is free to bring the `next` keys.
template <int Heads, class T>
[[gnu::noinline]] void add_values(const float* weights, const T* v, int64_t keys, int64_t stride,
                                  float* sums, const T* next) {
  in_groups<(Heads <= 3 ? 4 : 2)>(stride / kLanes, [&](auto vecs, int64_t first) {
    Vec added[Heads][vecs.value] = {};
    for (int64_t key = 0; key < keys; ++key) {
      prefetch(next + key * stride + first * kLanes, 0);
      for (int i = 0; i < vecs.value; ++i) {
        const Vec value = load(v + key * stride + (first + i) * kLanes);
        for (int h = 0; h < Heads; ++h) added[h][i] += splat(weights[h * kSpan * 2 + key]) * value;
      }
    }
    for (int h = 0; h < Heads; ++h) {
      for (int i = 0; i < vecs.value; ++i) {
        float* out = sums + h * stride + (first + i) * kLanes;
        store(out, load(out) + added[h][i]);
      }
    }
  });
}

// Turns scores into weights, and notes their peak and total in `partial`.
void weigh_scores(float* scores, int64_t count, float* partial) {
  store(scores + count, splat(-kInfinity));
  Vec highest = splat(-kInfinity), total = {};
  for (int64_t i = 0; i < count; i += kLanes) highest = vmax(highest, load(scores + i));
  float peak = highest[0];
  for (int i = 1; i < kLanes; ++i) peak = highest[i] > peak ? highest[i] : peak;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec weight = exp_nonpositive(load(scores + i) - peak);
    store(scores + i, weight);
    total += weight;
  }
  partial[0] = peak;
  partial[1] = sum(total);
}

// Decode: lanes run along a head, and up to four query heads share each read of the cache.
void attend_span(const HeadGroup& head, int64_t token, Range positions, float* partials,
                 float* scratch) {
  const int64_t size = head.size, stride = round_up(size, kLanes);
  float *q = scratch, *sums = q + 4 * stride, *scores = sums + 4 * stride;
  float* cells = scores + 4 * kSpan * 2;

  // `body` also gets the cells to fetch meanwhile: those of `other`, `ahead` cells further on.
  auto each_run = [&](const void* cache, const void* other, int64_t ahead, auto body) {
    for (int64_t at = positions.begin, keys; at < positions.end; at += keys) {
      keys = contiguous(head, at, positions.end, kSpan);
      float* weights = scores + (at - positions.begin);
      const int64_t offset = at % head.capacity * size;
      if (head.type == CellType::Fp16 && stride == size) {
        body(static_cast<const Half*>(cache) + offset, keys, weights,
             static_cast<const Half*>(other) + (at + ahead) % head.capacity * size);
      } else {
        const float* floats = as_floats(head, cache, at, keys, stride, cells);
        body(floats, keys, weights, floats);
      }
    }
  };

  in_groups<4>(head.group, [&](auto heads, int64_t first) {
    constexpr int kHeads = heads.value;
    float* partial = partials + first * partial_size(size);
    __builtin_memset(q, 0, 8 * stride * sizeof(float));
    for (int h = 0; h < kHeads; ++h) {
      rotate(head.q.data + token * head.q.stride + (first + h) * size, size, head.rotation, token,
             head.scale, q + h * stride);
    }
    each_run(head.keys, head.values, 0, [&](auto* k, int64_t keys, float* out, auto* values) {
      score_keys<kHeads>(q, k, keys, stride, out, values);
    });
    for (int h = 0; h < kHeads; ++h) {
      if (head.relative.buckets) {
        add_relative(head, token * head.group + first + h, positions.begin,
                     positions.end - positions.begin, scores + h * kSpan * 2, 1);
      }
      weigh_scores(scores + h * kSpan * 2, positions.end - positions.begin,
                   partial + h * partial_size(size));
    }
    each_run(head.values, head.keys, kSpan, [&](auto* v, int64_t keys, float* weights, auto* next) {
      add_values<kHeads>(weights, v, keys, stride, sums, next);
    });
    for (int h = 0; h < kHeads; ++h) {
      convert(sums + h * stride, size, partial + h * partial_size(size) + 2);
    }
  });
}
