// Quantizing attention's operands to 16-bit integers, two in each lane.

// A vector is scaled to this length, so its integers fit 16 bits and a dot product fits 32.
constexpr float kPairLimit = 32767;

// Rounds two vectors to integers, and puts one in the low half of each lane and one in the high.
inline Vec pair_up(Vec low, float low_factor, Vec high, float high_factor) {
  return (Vec)(((Unsigned)mul_add(low, low_factor, kRoundingShift) & 0xffff) |
               (Unsigned)mul_add(high, high_factor, kRoundingShift) << 16);
}

// In place: each two vectors of a row become one, and its length becomes the integers' scale.
template <int Count>
[[gnu::always_inline]] inline void pair_up_rows(float* rows, int64_t stride, int64_t width,
                                                float* lengths) {
  float factors[Count];
  for (int row = 0; row < Count; ++row) {
    factors[row] = lengths[row] > 1e-30f ? kPairLimit / lengths[row] : 0;
    lengths[row] = lengths[row] * (1 / kPairLimit) + 1e-35f;  // a masked score must stay infinite
  }
  for (int64_t i = 0; i < width; i += 2 * kLanes) {
#pragma GCC unroll 8
    for (int row = 0; row < Count; ++row) {
      float* row_values = rows + row * stride;
      store(row_values + i / 2, pair_up(load(row_values + i), factors[row],
                                        load(row_values + i + kLanes), factors[row]));
    }
  }
}

// For each of kLanes rows, the factor that makes it integers. Their scales go to `scales`.
template <class T>
[[gnu::always_inline]] inline Vec pair_factors(const T* rows, int64_t stride, int64_t width,
                                               float* scales) {
  Vec squares[kLanes] = {};
  for (int64_t i = 0; i < width; i += kLanes) {
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) {
      const Vec v = load(rows + row * stride + i);
      squares[row] = mul_add(v, v, squares[row]);
    }
  }
  // Halving a float's bits gives its inverse root to 4%, with no wait for the divider.
  const Vec total = sum_each(squares) + 1e-30f;
  const Vec factors = (Vec)(0x5f3759df - ((Unsigned)total >> 1)) * (0.96f * kPairLimit);
  store(scales, mul_add(total, 0.0f, 1 / factors));  // which keeps a NaN
  return factors;
}
