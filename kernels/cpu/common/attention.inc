// Attention, one span of keys at a time, for prefill and decode alike.
//
// Spans start at multiples of kSpan, and a key has the same lane whoever reads it. A span's softmax
// is taken apart from the others', a masked key with a finite value adds exactly zero, and spans
// are merged in order. So a query's result does not depend on the queries beside it, or on how the
// work is split.
//
// Both matmuls run on floats or, under `Pairs`, on two 16-bit integers in each lane.

template <bool Pairs>
constexpr int kDepth = Pairs ? 2 : 1;  // values in a lane

// Adds one query's relative position bias to its scores for these positions.
void add_relative(const HeadGroup& head, int64_t query, Range positions, float* scores) {
  const RelativeBias& relative = head.relative;
  const int64_t token = query / head.group, reach = relative.reach;
  const int64_t column = query % head.group * relative.count;
  const float* query_bias = relative.queries.data + token * relative.queries.stride + column;
  for (int64_t key = positions.begin; key < positions.end; ++key, ++scores) {
    const int64_t distance = lesser(relative.query_positions[token] - key, reach);
    const int64_t bucket = relative.buckets[distance < -reach ? 0 : distance + reach];
    float bias = query_bias[bucket];
    if (relative.keys.data)
      bias += relative.keys.data[key * relative.keys.stride + column + bucket];
    *scores += bias * kLog2E;
  }
}

// Some queries of one KV head. Within a span, keys are numbered from its start.
template <bool Pairs>
class Attender {
 public:
  Attender(const HeadGroup& head, Range queries, float* scratch)
      : head_(head),
        first_query_(queries.begin),
        count_(queries.end - queries.begin),
        width_(round_up(head.size, kUnit)),
        keys_(scratch),
        values_(keys_ + kSpan * width_),
        entries_(values_ + kSpan * width_),
        outputs_(entries_ + kUnit * width_),
        queries_(outputs_ + kPanelRows * width_) {
    int64_t token = queries.begin / head.group, member = queries.begin % head.group;
    for (int64_t i = 0; i < count_; ++i) {
      float* q = queries_ + i * width_;
      const float* row = head.q.data + token * head.q.stride + member * head.size;
      if (count_ > head.group) prefetch_row(row, head.size, head.q.stride);
      prepare_head(row, head.size, head.norm, head.rotation, token, head.scale * kLog2E, q);
      for (int64_t at = head.size; at < width_; ++at) q[at] = 0;
      if (Pairs) query_scales_[i] = __builtin_sqrtf(dot(q, q, width_));
      last_[i] = head.positions ? head.positions[token] : INT64_MAX - 1;
      if (++member == head.group) member = 0, ++token;
    }
    for (int64_t i = 0; Pairs && i < count_; ++i) {
      pair_up_rows<1>(queries_ + i * width_, 0, width_, query_scales_ + i);
    }
  }

  // Merges the span that holds these positions into each query's partial.
  void add_span(Range positions, float* partials) {
    base_ = positions.begin / kSpan * kSpan;
    present_ = {positions.begin - base_, positions.end - base_};
    const int64_t entry = positions.begin % head_.capacity;
    entry_of_base_ = entry - present_.begin;
    // Packing pays only where several groups of queries share it, or where it is the only way.
    const bool readable = head_.type == EntryType::Fp32 || (head_.type == EntryType::Fp16 && few());
    values_in_place_ = !Pairs && readable && width_ == head_.size &&
                       entry + (positions.end - positions.begin) <= head_.capacity;
    if (!one_group()) pack_keys(whole_units(present_));
    values_packed_ = false;
    in_groups<kPanelRows>(count_, [&](auto count, int64_t first) {
      add_queries<count.value>(first, partials + first * partial_size(head_.size));
    });
  }

 private:
  static constexpr int kUnit = kLanes * kDepth<Pairs>;  // keys and values come in multiples of it
  static constexpr int kChunk = 4 * kLanes;             // keys that are packed side by side

  bool one_group() const { return count_ <= kPanelRows; }
  bool few() const { return count_ <= 2 * kPanelRows; }

  template <class Body>
  [[gnu::always_inline]] static void each_chunk(Range keys, Body body) {
    for (int64_t at = keys.begin, end; at < keys.end; at = end) {
      end = lesser(keys.end, (at / kChunk + 1) * kChunk);
      body(Range{at, end});
    }
  }

  // One group of queries packs each chunk just before its use, in one place that stays in L1.
  float* packed(int64_t key) const {
    return keys_ + (one_group() ? 0 : key / kChunk * kChunk * (width_ / kDepth<Pairs>)) +
           key % kChunk;
  }

  static Range whole_units(Range keys) {
    return {keys.begin / kUnit * kUnit, round_up(keys.end, kUnit)};
  }

  Range seen_by(int64_t query) const {
    const int64_t end = last_[query] + 1 - base_;
    return {head_.window ? greater(present_.begin, end - head_.window) : present_.begin,
            lesser(present_.end, end)};
  }

  // Calls body(first key, rows, stride) for each unit of `units`. Absent keys are zeros.
  // Meanwhile it prefetches the entries of `next` that lie `ahead` positions further on.
  template <class Body>
  void each_unit(Range units, const void* cache, const void* next, int64_t ahead, Body body) {
    int64_t entry = entry_of_base_ + units.begin;
    for (int64_t key = units.begin; key < units.end; key += kUnit, entry += kUnit) {
      if (entry >= head_.capacity) entry %= head_.capacity;
      if (base_ + key + ahead <= last_[count_ - 1]) {
        prefetch_entries(head_, next, entry + ahead < head_.capacity ? entry + ahead : 0, kUnit);
      }
      const bool in_place = key >= present_.begin && key + kUnit <= present_.end &&
                            entry + kUnit <= head_.capacity && width_ == head_.size;
      if (in_place && head_.type == EntryType::Fp16) {
        body(key, static_cast<const Half*>(cache) + entry * head_.pitch, head_.pitch);
      } else if (in_place && head_.type == EntryType::Fp32) {
        body(key, static_cast<const float*>(cache) + entry * head_.pitch, head_.pitch);
      } else {
        const int64_t begin = greater(key, present_.begin), end = lesser(key + kUnit, present_.end);
        clear(entries_, (begin - key) * width_);
        read_entries(head_, cache, {base_ + begin, base_ + end}, width_,
                     entries_ + (begin - key) * width_);
        clear(entries_ + (end - key) * width_, (key + kUnit - end) * width_);
        body(key, static_cast<const float*>(entries_), width_);
      }
    }
  }

  // Transposed, so that each key has a lane and a score needs no sum across lanes.
  [[gnu::noinline]] void pack_keys(Range keys) {
    each_unit(
        keys, head_.keys, head_.values, 0, [&](int64_t first, const auto* rows, int64_t stride) {
          for (int64_t key = first; key < first + kUnit; key += kLanes, rows += kLanes * stride) {
            alignas(Vec) float factors[kLanes];
            if (Pairs) store(factors, pair_factors(rows, stride, width_, key_scales_ + key));
            float* out = packed(key);
            for (int64_t i = 0; i < width_; i += kUnit, out += kLanes * kChunk) {
              Vec block[kLanes];
#pragma GCC unroll 16
              for (int row = 0; row < kLanes; ++row) {
                const auto* source = rows + row * stride + i;
                block[row] = load(source);
                if (Pairs)
                  block[row] =
                      pair_up(block[row], factors[row], load(source + kLanes), factors[row]);
              }
              transpose(block);
#pragma GCC unroll 16
              for (int row = 0; row < kLanes; ++row) store(out + row * kChunk, block[row]);
            }
          }
        });
  }

  [[gnu::noinline]] void pack_values() {
    each_unit(whole_units(present_), head_.values, head_.keys, kSpan,
              [&](int64_t first, const auto* rows, int64_t stride) {
                const int64_t width = width_;
                alignas(Vec) float factors[kUnit];
                for (int row = 0; Pairs && row < kUnit; row += kLanes) {
                  store(factors + row, pair_factors(rows + row * stride, stride, width,
                                                    value_scales_ + first + row));
                }
                float* out = values_ + first / kDepth<Pairs> * width;
                for (int row = 0; row < kLanes; ++row, rows += stride, out += width) {
#pragma GCC unroll 2
                  for (int64_t i = 0; i < width; i += kLanes) {
                    Vec v = load(rows + i);
                    if constexpr (Pairs) {
                      v = pair_up(v, factors[row], load(rows + kLanes * stride + i),
                                  factors[kLanes + row]);
                    }
                    store(out + i, v);
                  }
                }
              });
  }

  // Masks the queries' scores, and finds the whole number that is nearest to the highest of each.
  template <int Count>
  [[gnu::always_inline]] void find_peaks(int64_t first, Range keys, float (*scores)[kSpan],
                                         float* peaks) const {
    for (int i = 0; !Pairs && head_.relative.buckets && i < Count; ++i) {
      const Range seen = seen_by(first + i);
      if (seen.begin >= seen.end) continue;
      add_relative(head_, first_query_ + first + i, {base_ + seen.begin, base_ + seen.end},
                   scores[i] + seen.begin);
    }
    const Range seen_by_all{seen_by(first + Count - 1).begin, seen_by(first).end};
    Vec highest[Count];
    for (Vec& lanes : highest) lanes = splat(-kInfinity);
    for (int64_t key = keys.begin; key < keys.end; key += kLanes) {
      const bool masked = key < seen_by_all.begin || key + kLanes > seen_by_all.end;
      Vec lane_scores[Count];
      for (int i = 0; i < Count; ++i) lane_scores[i] = load(scores[i] + key);
      for (int i = 0; Pairs && i < Count; ++i) lane_scores[i] *= load(key_scales_ + key);
      if (__builtin_expect(masked, 0)) {
        const Ints numbers = lane_numbers(kEachLane) + static_cast<int32_t>(key);
#pragma GCC unroll 8
        for (int i = 0; i < Count; ++i) {
          const Range seen = seen_by(first + i);
          lane_scores[i] =
              numbers >= static_cast<int32_t>(seen.begin) ? lane_scores[i] : splat(-kInfinity);
          lane_scores[i] =
              numbers < static_cast<int32_t>(seen.end) ? lane_scores[i] : splat(-kInfinity);
        }
      }
      for (int i = 0; (Pairs || masked) && i < Count; ++i) store(scores[i] + key, lane_scores[i]);
      for (int i = 0; i < Count; ++i) highest[i] = vmax(highest[i], lane_scores[i]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) {
      const float top = reduce(highest[i], [](Vec a, Vec b) { return vmax(a, b); })[0];
      const float peak = __builtin_rintf(Pairs ? top * query_scales_[first + i] : top);
      peaks[i] = peak > kNoPeak ? peak : kNoPeak;
    }
  }

  // Each stage takes all the queries side by side, so that their long chains overlap.
  template <int Count>
  [[gnu::noinline]] void add_queries(int64_t first, float* partials) {
    const Range seen{seen_by(first).begin, seen_by(first + Count - 1).end};
    if (seen.begin >= seen.end) return;
    const Range keys = whole_units(seen);
    alignas(Vec) float scores[Count][kSpan], peaks[Count], totals[Count], scales[Count];
    each_chunk(keys, [&](Range chunk) {
      if (one_group()) pack_keys(chunk);
      multiply_panel<Pairs, Count>({queries_ + first * width_, width_}, packed(chunk.begin), kChunk,
                                   width_ / kDepth<Pairs>, chunk.end - chunk.begin,
                                   *scores + chunk.begin, kSpan);
    });
    find_peaks<Count>(first, keys, scores, peaks);
    if (!values_in_place_ && !values_packed_) pack_values(), values_packed_ = true;

    Vec sums[Count] = {}, scaled_sums[Count] = {};
    for (int64_t key = keys.begin; key < keys.end; key += kLanes) {
      Vec weights[Count];
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i) {
        const Vec score = load(scores[i] + key);
        weights[i] = Pairs ? mul_add(score, query_scales_[first + i], -peaks[i]) : score - peaks[i];
      }
      // As many at once as leave room for the sums and the constants.
      constexpr int kFirst = kRegisters > 16 ? Count : (Count + 1) / 2;
      exp2_each<kFirst>(weights);
      if constexpr (kFirst < Count) exp2_each<Count - kFirst>(weights + kFirst);
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i) {
        sums[i] += weights[i];
        if (Pairs) scaled_sums[i] += weights[i] *= load(value_scales_ + key);
        store(scores[i] + key, weights[i]);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) {
      scales[i] = Pairs ? sum(scaled_sums[i]) : 1;
      totals[i] = sum(sums[i]);
    }
    // Weights are scaled by their sum, and so the sum of their products with values fits 32 bits.
    if (Pairs) pair_up_rows<Count>(*scores + keys.begin, kSpan, keys.end - keys.begin, scales);

    const Range used = Pairs ? keys : seen;
    auto add_values = [&](const auto* values, int64_t stride, uintptr_t fetch) {
      multiply_panel<Pairs, Count>({*scores + used.begin, kSpan}, values, stride,
                                   (used.end - used.begin) / kDepth<Pairs>, width_, outputs_,
                                   width_, fetch);
    };
    if (!values_in_place_) {
      add_values(values_ + used.begin / kDepth<Pairs> * width_, width_, 0);
    } else if constexpr (!Pairs) {
      const int64_t offset = (entry_of_base_ + used.begin) * head_.pitch;
      // The values have arrived by now, so memory is free to bring the next span's keys.
      const uintptr_t next_keys = reinterpret_cast<uintptr_t>(head_.keys) -
                                  reinterpret_cast<uintptr_t>(head_.values) +
                                  kSpan * head_.pitch * sizeof(Half);
      if (head_.type == EntryType::Fp16) {
        add_values(static_cast<const Half*>(head_.values) + offset, head_.pitch,
                   base_ + kSpan <= last_[0] ? next_keys : 0);
      } else {
        add_values(static_cast<const float*>(head_.values) + offset, head_.pitch, 0);
      }
    }
    merge_spans<Count>({outputs_, width_}, scales, peaks, totals, head_.size, partials);
  }

  const HeadGroup& head_;
  const int64_t first_query_, count_, width_;
  float *const keys_, *const values_, *const entries_, *const outputs_, *const queries_;
  bool values_in_place_, values_packed_;
  int64_t base_, entry_of_base_, last_[kMostQueries];
  Range present_;
  alignas(Vec) float key_scales_[kSpan], value_scales_[kSpan], query_scales_[kMostQueries];
};

template <bool Pairs>
void attend_spans(const HeadGroup& head, Range queries, Range positions, float* partials,
                  int64_t span_stride, float* scratch) {
  prefetch_entries(head, head.keys, positions.begin % head.capacity,
                   lesser(32, positions.end - positions.begin));
  Attender<Pairs> attender(head, queries, scratch);
  for (int64_t at = positions.begin, end; at < positions.end; at = end, partials += span_stride) {
    end = lesser(positions.end, (at / kSpan + 1) * kSpan);
    attender.add_span({at, end}, partials);
  }
}

void attend(const HeadGroup& head, Range queries, Range positions, float* partials,
            int64_t span_stride, float* scratch) {
  const bool paired = head.quantized && !head.relative.buckets;
  auto* spans = paired ? attend_spans<kPairedAttention> : attend_spans<false>;
  spans(head, queries, positions, partials, span_stride, scratch);
}
