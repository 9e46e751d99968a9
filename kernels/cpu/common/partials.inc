// Merging the softmaxes that a query takes over separate spans of keys.

constexpr float kNoPeak = -__FLT_MAX__;

// 2^exponent for a whole number up to 0, and zero where that is too small for a float.
inline float power_of_two(float exponent) {
  const int32_t bits = (static_cast<int32_t>(exponent > -127 ? exponent : -127) + 127) << 23;
  return load_as<float>(&bits);
}

// Peaks are whole numbers, so rescaling is exact, and merging into an empty partial is a copy.
template <int Count>
[[gnu::always_inline]] inline void merge_spans(Rows values, const float* scales, const float* peaks,
                                               const float* totals, int64_t size, float* partials) {
  const int64_t stride = partial_size(size);
  float kept[Count], added[Count];
#pragma GCC unroll 8
  for (int q = 0; q < Count; ++q) {
    float& peak = partials[q * stride + partial_peak(size)];
    float& total = partials[q * stride + partial_total(size)];
    const float highest = peaks[q] > peak ? peaks[q] : peak;
    kept[q] = power_of_two(peak - highest), added[q] = power_of_two(peaks[q] - highest);
    peak = highest;
    total = total * kept[q] + totals[q] * added[q];
  }
  for (int64_t i = 0; i < size; i += kLanes) {
#pragma GCC unroll 8
    for (int q = 0; q < Count; ++q) {
      float* sums = partials + q * stride + i;
      const Vec scaled = load(values.data + q * values.stride + i) * scales[q];
      store(sums, mul_add(scaled, added[q], load(sums) * kept[q]));
    }
  }
}

void start_partials(float* partials, int64_t count, int64_t size) {
  clear(partials, count * partial_size(size));
  for (int64_t i = 0; i < count; ++i)
    partials[i * partial_size(size) + partial_peak(size)] = kNoPeak;
}

// Merges a query's `count` partials into the first, and writes its output.
void finish_partials(float* partial, int64_t count, int64_t stride, int64_t size, float* y) {
  for (int64_t i = 1; i < count; ++i) {
    const float* next = partial + i * stride;
    const float one = 1;
    merge_spans<1>({next, 0}, &one, next + partial_peak(size), next + partial_total(size), size,
                   partial);
  }
  const float inverse = 1 / partial[partial_total(size)];
  for (int64_t i = 0; i < size; i += kLanes) store(y + i, load(partial + i) * inverse, size - i);
}
