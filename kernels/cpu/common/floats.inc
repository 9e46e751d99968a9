// Exponentials, activations, norms and rotations.

constexpr float kLog2E = 1.44269504f;

// 2^x for x < 128, to two ten-millionths. Zero below -126.5; NaN stays NaN. Each stage passes over
// all the vectors, since one vector's chain is too long for the CPU to overlap with the next.
template <int N>
[[gnu::always_inline]] inline void exp2_each(Vec* x) {
  constexpr float kShift = kRoundingShift + 127;  // leaves the power's exponent in the low bits
  Vec shifted[N], series[N];
  for (int i = 0; i < N; ++i) x[i] = vmax(splat(-127), x[i]);
  for (int i = 0; i < N; ++i) shifted[i] = x[i] + kShift;
  for (int i = 0; i < N; ++i) x[i] -= shifted[i] - kShift;
  for (int i = 0; i < N; ++i) series[i] = mul_add(x[i], 0.00132647273f, 0.00967151299f);
  for (int i = 0; i < N; ++i) series[i] = mul_add(series[i], x[i], 0.0555073358f);
  for (int i = 0; i < N; ++i) series[i] = mul_add(series[i], x[i], 0.240222424f);
  for (int i = 0; i < N; ++i) series[i] = mul_add(series[i], x[i], 0.693147004f);
  for (int i = 0; i < N; ++i) series[i] = mul_add(series[i], x[i], 1.0f);
  for (int i = 0; i < N; ++i) x[i] = series[i] * (Vec)((Unsigned)shifted[i] << 23);
}

// e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2. Zero below -87; NaN stays NaN. It keeps the
// digits that multiplying by log2(e) would lose, which a scan's state would add up.
[[gnu::always_inline]] inline Vec exp_nonpositive(Vec x) {
  const Vec shifted = mul_add(x, kLog2E, kRoundingShift + 127);
  const Vec n = shifted - (kRoundingShift + 127);
  const Vec r = mul_add(n, 2.12194440e-4f, mul_add(n, -0.693359375f, x));
  Vec series = mul_add(r, 1.0f / 720, 1.0f / 120);
  series = mul_add(series, r, 1.0f / 24);
  series = mul_add(series, r, 1.0f / 6);
  series = mul_add(series, r, 0.5f);
  series = mul_add(series, r, 1.0f);
  series = mul_add(series, r, 1.0f);
  return x < -87.0f ? Vec{} : series * (Vec)((Unsigned)shifted << 23);
}

// ln(1 + e^x) is max(x, 0) + 2 atanh(s), where s = e / (2 + e) and e = e^-|x|.
inline Vec softplus(Vec x) {
  const Vec e = exp_nonpositive((Vec)((Ints)x | INT32_MIN)), s = e / (2.0f + e), square = s * s;
  Vec series = splat(2.0f / 13);
  for (int power = 11; power > 0; power -= 2) series = mul_add(series, square, 2.0f / power);
  return mul_add(s, series, vmax(x, Vec{}));
}

[[gnu::always_inline]] inline Vec sigmoid(Vec z) {
  const Vec e = exp_nonpositive((Vec)((Ints)z | INT32_MIN));
  return (z < 0.0f ? e : splat(1)) / (1.0f + e);
}

inline Vec hyperbolic_tangent(Vec x) {
  const Vec e = exp_nonpositive((Vec)((Ints)(x + x) | INT32_MIN)), square = x * x;
  // Near zero, 1 - e would lose its digits.
  const Vec series = mul_add(mul_add(square, -17.0f / 315, 2.0f / 15), square, -1.0f / 3);
  const Vec far = (1.0f - e) / (1.0f + e);
  return square < 0.04f ? mul_add(x * square, series, x) : x < 0.0f ? -far : far;
}

[[gnu::always_inline]] inline Vec activate(Gate gate, Vec x) {
  if (gate == Gate::None) return x;
  if (gate == Gate::Relu) return x < 0.0f ? Vec{} : x;
  if (gate == Gate::Gelu) {
    // Abramowitz and Stegun's 7.1.28 gives the normal distribution's tail to 2e-7.
    const Vec z = (Vec)((Ints)x & INT32_MAX) * 0.707106781f;
    Vec base = mul_add(z, 0.0000430638f, 0.0002765672f);
    base = mul_add(base, z, 0.0001520143f);
    base = mul_add(base, z, 0.0092705272f);
    base = mul_add(base, z, 0.0422820123f);
    base = mul_add(base, z, 0.0705230784f);
    base = mul_add(base, z, 1.0f);
    for (int i = 0; i < 4; ++i) base *= base;
    const Vec tail = 0.5f / base;
    return x * (x < 0.0f ? tail : 1.0f - tail);
  }
  // (1 + tanh(z)) / 2 is sigmoid(2z).
  return x * sigmoid(gate == Gate::Silu ? x : x * mul_add(x * x, 0.0713548163f, 1.59576912f));
}

void activate_all(Gate gate, float* x, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(x + i, activate(gate, load(x + i, count - i)), count - i);
  }
}

void apply(Function function, const float* x, int64_t count, float* y) {
  auto scalars = [&](float (*body)(float)) {
    for (int64_t i = 0; i < count; ++i) y[i] = body(x[i]);
  };
  auto vectors = [&](auto body) {
    for (int64_t i = 0; i < count; i += kLanes)
      store(y + i, body(load(x + i, count - i)), count - i);
  };
  switch (function) {
    case Function::Sin:
      return scalars(sinf);
    case Function::Cos:
      return scalars(cosf);
    case Function::Exp:
      return scalars(expf);
    case Function::Log:
      return scalars(logf);
    case Function::Sqrt:
      return scalars(sqrtf);
    case Function::Tanh:
      return vectors([](Vec v) { return hyperbolic_tangent(v); });
    case Function::Sigmoid:
      return vectors([](Vec v) { return sigmoid(v); });
    case Function::Softplus:
      return vectors([](Vec v) { return softplus(v); });
    case Function::Gelu:
      return vectors([](Vec v) { return activate(Gate::Gelu, v); });
    case Function::GeluTanh:
      return vectors([](Vec v) { return activate(Gate::GeluTanh, v); });
  }
}

void add_scaled(const float* __restrict x, float scale, int64_t count, float* __restrict y) {
  for (int64_t i = 0; i < count; ++i) y[i] += scale * x[i];
}

template <class From, class To>
void convert(const From* x, int64_t count, To* y) {
  for (int64_t i = 0; i < count; i += kLanes) store(y + i, load(x + i, count - i), count - i);
}

// The sum of term(start, values left) over the vectors of a row, in four chains that overlap.
template <class Term>
inline float sum_over(int64_t size, Term term) {
  Vec sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    for (int chain = 0; chain < 4; ++chain) sums[chain] += term(i + chain * kLanes, kLanes);
  }
  for (; i < size; i += kLanes) sums[0] += term(i, size - i);
  return sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

inline float dot(const float* a, const float* b, int64_t size) {
  return sum_over(size,
                  [&](int64_t i, int64_t left) { return load(a + i, left) * load(b + i, left); });
}

// `y` may be `x`.
void normalize(const float* x, int64_t size, const Norm& norm, float* y) {
  const float count = static_cast<float>(size);
  if (norm.centered) {
    const float mean = sum_over(size, [&](int64_t i, int64_t left) { return load(x + i, left); });
    for (int64_t i = 0; i < size; ++i) y[i] = x[i] - mean / count;
    x = y;
  }
  const float scale = 1 / __builtin_sqrtf(dot(x, x, size) / count + norm.epsilon);
  const float *weight = norm.weight, *bias = norm.bias;
  for (int64_t i = 0; i < size; i += kLanes) {
    const int64_t left = size - i;
    const Vec v = load(x + i, left) * scale * load(weight + i, left);
    store(y + i, bias ? v + load(bias + i, left) : v, left);
  }
}

// The optional norm and rotation of a query's or a key's head.
void prepare_head(const float* head, int64_t size, const Norm& norm, const Rotation& rotation,
                  int64_t token, float scale, float* y) {
  if (norm.weight) {
    normalize(head, size, norm, y);
    head = y;
  }
  const int64_t pairs = rotation.pairs;
  for (int64_t i = 0; i < pairs; i += kLanes) {
    const int64_t left = pairs - i, angle = token * pairs + i;
    const Vec cos = load(rotation.cos + angle, left), sin = load(rotation.sin + angle, left);
    const Vec a = load(head + i, left), b = load(head + pairs + i, left);
    store(y + i, (a * cos - b * sin) * scale, left);
    store(y + pairs + i, (b * cos + a * sin) * scale, left);
  }
  for (int64_t i = 2 * pairs; i < size; i += kLanes) {
    store(y + i, load(head + i, size - i) * scale, size - i);
  }
}
