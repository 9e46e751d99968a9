// Loads, shuffles and reductions for any vector width. An instruction set's file includes the .inc
// files in its own unnamed namespace, after it defines Vec, Ints, kLanes and the primitives that
// docs/kernels.md lists. They call no standard templates: the linker keeps one copy of those, and
// it might be the one that this CPU cannot run.

constexpr float kInfinity = __builtin_inff();
// Adding this leaves a float's nearest integer in its low bits.
constexpr float kRoundingShift = 12582912.0f;

using Unsigned = uint32_t __attribute__((vector_size(sizeof(Vec))));

inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }
inline Vec splat(Vec x) { return x; }

// a * b + c. The compiler fuses nothing by itself, since it might do so in one copy of a loop and
// not in another, and a token's result would then depend on its neighbours.
template <class A, class B, class C>
[[gnu::always_inline]] inline Vec mul_add(A a, B b, C c) {
  return fused(splat(a), splat(b), splat(c));
}

// The address may lie past the end of `base`: a prefetch never faults. What is read only `Once`
// should not push the rest out of the caches. GCC drops a call to a function that only prefetches,
// so such functions must be inlined.
template <bool Once = false>
[[gnu::always_inline]] inline void prefetch(const void* base, uintptr_t bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes_ahead),
                     0, Once ? 0 : 3);
}

// Asks for some columns of the row that lies a few tokens further on. Rows lie far apart, so the
// CPU does not foresee them.
[[gnu::always_inline]] inline void prefetch_row(const float* columns, int64_t count,
                                                int64_t stride) {
  constexpr int64_t kTokensAhead = 4;
  for (int64_t at = 0; at < count; at += 16)
    prefetch(columns, (kTokensAhead * stride + at) * sizeof(float));
}

// Not through memcpy, which GCC makes a load of integers and then spills to use as floats.
typedef Vec UnalignedVec __attribute__((aligned(4), may_alias));
inline Vec load(const float* x) { return *reinterpret_cast<const UnalignedVec*>(x); }
inline void store(float* y, Vec v) { *reinterpret_cast<UnalignedVec*>(y) = v; }

template <class T>
inline T load_as(const void* bytes) {
  T value;
  __builtin_memcpy(&value, bytes, sizeof value);
  return value;
}

// Four bytes, in every lane.
inline Ints broadcast(const void* bytes) { return Ints{} + load_as<int32_t>(bytes); }

// Reads up to a vector, and pads it with zeros.
template <class T>
inline Vec load(const T* x, int64_t available) {
  if (__builtin_expect(available >= kLanes, 1)) return load(x);
  T padded[kLanes] = {};
  for (int64_t i = 0; i < available; ++i) padded[i] = x[i];
  return load(padded);
}

template <class T>
inline void store(T* y, Vec v, int64_t room) {
  if (__builtin_expect(room >= kLanes, 1)) return store(y, v);
  T whole[kLanes];
  store(whole, v);
  for (int64_t i = 0; i < room; ++i) y[i] = whole[i];
}

inline void clear(float* x, int64_t count) { __builtin_memset(x, 0, count * sizeof(float)); }
inline Vec to_floats(Ints v) { return __builtin_convertvector(v, Vec); }

constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

template <int... Lane>
constexpr Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}

// Each lane takes the one that `Source` names, counting through a and then b.
template <int (*Source)(int), int... Lane>
[[gnu::always_inline]] inline Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source(Lane)...);
#else
  constexpr Ints kSources{Source(Lane)...};
  return __builtin_shuffle(a, b, kSources);
#endif
}

template <int Distance>
constexpr int opposite(int lane) {
  return lane ^ Distance;
}

// Within groups of four lanes it interleaves, and across them it swaps: the cheap shuffles.
template <int Distance, int Side>
constexpr int exchanged(int lane) {
  if (Distance < 4) return lane % 2 * kLanes + lane / 4 * 4 + Side * 2 + lane % 4 / 2;
  return (lane & Distance ? kLanes : 0) + (lane & ~Distance) + Side * Distance;
}

template <int Distance = kLanes / 2>
[[gnu::always_inline]] inline void transpose(Vec* rows) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if (row & Distance) continue;
    const Vec a = rows[row], b = rows[row + Distance];
    rows[row] = shuffle<exchanged<Distance, 0>>(a, b, kEachLane);
    rows[row + Distance] = shuffle<exchanged<Distance, 1>>(a, b, kEachLane);
  }
  if constexpr (Distance > 1) transpose<Distance / 2>(rows);
}

// Lane i is the sum of the lanes of v[i].
template <int Distance = kLanes / 2>
[[gnu::always_inline]] inline Vec sum_each(const Vec* v) {
  Vec sums[Distance];
#pragma GCC unroll 16
  for (int i = 0; i < Distance; ++i) {
    sums[i] = shuffle<exchanged<Distance, 0>>(v[i], v[i + Distance], kEachLane) +
              shuffle<exchanged<Distance, 1>>(v[i], v[i + Distance], kEachLane);
  }
  if constexpr (Distance > 1) return sum_each<Distance / 2>(sums);
  return sums[0];
}

// Combines all lanes, and leaves the result in each.
template <int Distance = kLanes / 2, class Vector, class Combine>
[[gnu::always_inline]] inline Vector reduce(Vector v, Combine combine) {
  v = combine(v, (Vector)shuffle<opposite<Distance>>((Vec)v, (Vec)v, kEachLane));
  if constexpr (Distance > 1) return reduce<Distance / 2>(v, combine);
  return v;
}

template <class Vector>
[[gnu::always_inline]] inline auto sum(Vector v) {
  return reduce(v, [](Vector a, Vector b) { return a + b; })[0];
}

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls body(Count<n>(), start) over [0, count) in groups of at most Most, so that the body's
// loops unroll and its accumulators stay in registers.
template <int Most, class Body>
[[gnu::always_inline]] inline void in_groups(int64_t count, Body body, int64_t start = 0) {
  for (; start + Most <= count; start += Most) body(Count<Most>(), start);
  if constexpr (Most > 1) in_groups<Most - 1>(count, body, start);
}
