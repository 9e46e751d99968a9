// Matmuls whose right side is row-major. Each output is one chain of multiply-adds, in order.
// Under `Pairs`, each lane holds two 16-bit integers in the place of a float.

constexpr int kPanelRows = 6;  // whose sums stay in registers together

// out[r] = the sum over i of a[r][i] * b[i], where b[i] and out[r] are `Vecs` vectors. Halves
// come straight from a cache, so it prefetches what lies `fetch` bytes from them.
template <bool Pairs, int Count, int Vecs, class T, class Words = Int16Block>
[[gnu::noinline]] void multiply_rows(const float* a, int64_t a_stride, const T* b, int64_t b_stride,
                                     int64_t depth, float* out, int64_t out_stride,
                                     uintptr_t fetch) {
  using Sum = std::conditional_t<Pairs, Ints, Vec>;
  Sum sums[Count][Vecs] = {};
  for (int64_t i = 0; i < depth; ++i, b += b_stride) {
    for (size_t at = 0; sizeof(T) == 2 && at < Vecs * kLanes * sizeof(T); at += 64)
      prefetch(b, fetch + at);
#pragma GCC unroll 32
    for (int n = 0; n < Count * Vecs; ++n) {
      // The shorter side stays in registers.
      const int r = Count < Vecs ? n % Count : n / Vecs, v = Count < Vecs ? n / Count : n % Vecs;
      const Vec factor = splat(a[r * a_stride + i]), lanes = load(b + v * kLanes);
      if constexpr (Pairs) {
        sums[r][v] = Dot<8, Words>::add(sums[r][v], (Ints)lanes, (Ints)factor, 0);
      } else {
        sums[r][v] = mul_add(factor, lanes, sums[r][v]);
      }
    }
  }
#pragma GCC unroll 32
  for (int n = 0; n < Count * Vecs; ++n) {
    store(out + n / Vecs * out_stride + n % Vecs * kLanes,
          __builtin_convertvector(sums[n / Vecs][n % Vecs], Vec));
  }
}

// The same for any whole number of vectors.
template <bool Pairs, int Count, class T>
[[gnu::always_inline]] inline void multiply_panel(Rows a, const T* b, int64_t b_stride,
                                                  int64_t depth, int64_t width, float* out,
                                                  int64_t out_stride, uintptr_t fetch = 0) {
  constexpr int kVecs = kRegisters * 3 / 4 / Count >= 4 ? 4 : 2;
  in_groups<kVecs>(width / kLanes, [&](auto vecs, int64_t v) {
    multiply_rows<Pairs, Count, vecs.value>(a.data, a.stride, b + v * kLanes, b_stride, depth,
                                            out + v * kLanes, out_stride, fetch);
  });
}

// [rows, depth] times [depth, width].
void batch_matmul(const float* a, const float* b, int64_t rows, int64_t depth, int64_t width,
                  float* y, float* scratch) {
  const int64_t whole = width / kLanes * kLanes, rest = width - whole;
  float *padded = scratch, *sums = padded + depth * kLanes;
  for (int64_t i = 0; rest && i < depth; ++i) {
    store(padded + i * kLanes, load(b + i * width + whole, rest));
  }
  in_groups<kPanelRows>(rows, [&](auto count, int64_t row) {
    const Rows a_rows{a + row * depth, depth};
    multiply_panel<false, count.value>(a_rows, b, width, depth, whole, y + row * width, width);
    if (!rest) return;
    multiply_panel<false, count.value>(a_rows, padded, kLanes, depth, kLanes, sums, kLanes);
    for (int i = 0; i < count.value; ++i) {
      store(y + (row + i) * width + whole, load(sums + i * kLanes), rest);
    }
  });
}
