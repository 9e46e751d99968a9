// Float arithmetic for any vector width. An instruction set's file includes the .inc files in
// its own unnamed namespace, after it defines Vec, Ints, kLanes, splat, vmax, sum_each and
// loads of halves and bytes. They use no standard templates: the linker keeps one copy of
// those, and it might be the one that this CPU cannot run.

constexpr float kInfinity = __builtin_inff();

inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

// The address may lie past the end of `base`: a prefetch never faults.
inline void prefetch(const void* base, uintptr_t bytes_ahead) {
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes_ahead));
}

// Not through memcpy, which GCC makes a load of integers and then spills to use as floats.
typedef Vec UnalignedVec __attribute__((aligned(4), may_alias));
inline Vec load(const float* x) { return *reinterpret_cast<const UnalignedVec*>(x); }
inline void store(float* y, Vec v) { *reinterpret_cast<UnalignedVec*>(y) = v; }

// Reads up to a vector, and pads it with zeros.
template <class T>
inline Vec load(const T* x, int64_t available) {
  if (available >= kLanes) return load(x);
  T padded[kLanes] = {};
  for (int64_t i = 0; i < available; ++i) padded[i] = x[i];
  return load(padded);
}

template <class T>
inline void store(T* y, Vec v, int64_t room) {
  if (room >= kLanes) return store(y, v);
  T whole[kLanes];
  store(whole, v);
  for (int64_t i = 0; i < room; ++i) y[i] = whole[i];
}

inline float sum(Vec v) {
  float total = 0;
  for (int i = 0; i < kLanes; ++i) total += v[i];
  return total;
}

// Adding this leaves a float's nearest integer in its low bits.
constexpr float kRoundingShift = 12582912.0f;

// e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2. Zero below -87; NaN stays NaN.
inline Vec exp_nonpositive(Vec x) {
  const Vec shifted = x * 1.44269504f + kRoundingShift;
  const Vec n = shifted - kRoundingShift;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = r * (1.0f / 720) + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  const Vec power = (Vec)((((Ints)shifted + 127) & 255) << 23);
  return (Vec)((Ints)(series * power) & ~(x < -87.0f));
}

inline Vec sigmoid(Vec x) {
  const Vec e = exp_nonpositive((Vec)((Ints)x | INT32_MIN));
  return (x < 0.0f ? e : splat(1.0f)) / (1.0f + e);
}

inline Vec activate(Gate gate, Vec x) {
  if (gate == Gate::None) return x;
  if (gate == Gate::Relu) return x < 0.0f ? Vec{} : x;
  if (gate == Gate::Gelu) {
    // Abramowitz and Stegun's 7.1.28 gives the normal distribution's tail to 2e-7.
    const Vec z = (Vec)((Ints)x & INT32_MAX) * 0.707106781f;
    Vec base = z * 0.0000430638f + 0.0002765672f;
    base = base * z + 0.0001520143f;
    base = base * z + 0.0092705272f;
    base = base * z + 0.0422820123f;
    base = base * z + 0.0705230784f;
    base = base * z + 1.0f;
    for (int i = 0; i < 4; ++i) base *= base;
    const Vec tail = 0.5f / base;
    return x * (x < 0.0f ? tail : 1.0f - tail);
  }
  // (1 + tanh(z)) / 2 is sigmoid(2z).
  return x * sigmoid(gate == Gate::Silu ? x : x * (1.59576912f + 0.0713548163f * x * x));
}

void activate_all(Gate gate, float* x, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(x + i, activate(gate, load(x + i, count - i)), count - i);
  }
}

void add_scaled(const float* __restrict x, float scale, int64_t count, float* __restrict y) {
  for (int64_t i = 0; i < count; ++i) y[i] += scale * x[i];
}

template <class From, class To>
void convert(const From* x, int64_t count, To* y) {
  for (int64_t i = 0; i < count; i += kLanes) store(y + i, load(x + i, count - i), count - i);
}

void rms_norm(const float* x, const float* weight, int64_t size, float epsilon, float* y) {
  Vec squares = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec v = load(x + i, size - i);
    squares += v * v;
  }
  const float scale = 1 / __builtin_sqrtf(sum(squares) / static_cast<float>(size) + epsilon);
  for (int64_t i = 0; i < size; ++i) y[i] = x[i] * scale * weight[i];
}

void rotate(const float* __restrict head, int64_t size, const Rotation& rotation, int64_t token,
            float scale, float* __restrict y) {
  const int64_t pairs = rotation.pairs;
  for (int64_t i = 0; i < pairs; ++i) {
    const float cos = rotation.cos[token * pairs + i], sin = rotation.sin[token * pairs + i];
    y[i] = (head[i] * cos - head[i + pairs] * sin) * scale;
    y[i + pairs] = (head[i + pairs] * cos + head[i] * sin) * scale;
  }
  for (int64_t i = 2 * pairs; i < size; ++i) y[i] = head[i] * scale;
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls body(Count<n>(), start) over [0, count) in groups of at most Most, so that the body's
// loops unroll and its accumulators stay in registers.
template <int Most, class Body>
inline void in_groups(int64_t count, Body body, int64_t start = 0) {
  for (; start + Most <= count; start += Most) body(Count<Most>(), start);
  if constexpr (Most > 1) in_groups<Most - 1>(count, body, start);
}
