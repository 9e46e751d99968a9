// Writing and reading the entries of a KV cache. edgellm/ops/cache_entries.py defines the formats.

constexpr int kExponentBias = 56, kOverflow = 127;

inline float step_of(int exponent) {
  static constexpr float kEighths[8] = {1.0f,        1.09050773f, 1.18920712f, 1.29683955f,
                                        1.41421356f, 1.54221083f, 1.68179283f, 1.83400809f};
  if (exponent == kOverflow) return __builtin_nanf("");
  const int32_t bits = ((exponent - kExponentBias + 127 * 8) / 8) << 23;
  float octave;
  __builtin_memcpy(&octave, &bits, sizeof octave);
  return octave * kEighths[exponent & 7];
}

void write_entry(const float* head, int64_t size, EntryType type, void* entry) {
  if (type == EntryType::Fp32) return convert(head, size, static_cast<float*>(entry));
  if (type == EntryType::Fp16) return convert(head, size, static_cast<Half*>(entry));
  int8_t* codes = static_cast<int8_t*>(entry);
  for (int64_t first = 0; first < size; first += kBlock) {
    const int64_t end = lesser(size, first + kBlock);
    float peak = 0;
    for (int64_t i = first; i < end; ++i) {
      const float magnitude = head[i] == head[i] ? __builtin_fabsf(head[i]) : kInfinity;
      peak = magnitude > peak ? magnitude : peak;
    }
    const float wanted = __builtin_ceilf(8 * __builtin_log2f(peak / 127)) + kExponentBias;
    const int exponent = wanted < -128 ? -128 : wanted < kOverflow ? int(wanted) : kOverflow;
    codes[size + first / kBlock] = static_cast<int8_t>(exponent);
    const float step = step_of(exponent);
    for (int64_t i = first; i < end; ++i) {
      codes[i] = exponent == kOverflow ? 0 : static_cast<int8_t>(__builtin_rintf(head[i] / step));
    }
  }
}

template <class T>
inline void read_entry(const T* entry, int64_t size, int64_t stride, float* out) {
  for (int64_t i = 0; i < stride; i += kLanes) store(out + i, load(entry + i, size - i));
}

inline void read_entry(const int8_t* entry, int64_t size, int64_t stride, float* out) {
  for (int64_t first = 0; first < stride; first += kBlock) {
    prefetch(entry + first, 2048);
    const float step = step_of(entry[size + first / kBlock]);
    if (first + kBlock <= size) {
      for (int i = 0; i < kBlock; i += kLanes)
        store(out + first + i, load(entry + first + i) * step);
      continue;
    }
    for (int64_t i = first; i < stride; i += kLanes)
      store(out + i, load(entry + i, size - i) * step);
  }
}

// The entries of these positions, as floats in rows of `stride` with zeros in the padding.
void read_entries(const HeadGroup& head, const void* cache, Range positions, int64_t stride,
                  float* out) {
  auto read = [&](auto* entries) {
    int64_t entry = positions.begin % head.capacity;
    for (int64_t at = positions.begin; at < positions.end; ++at, out += stride) {
      read_entry(entries + entry * head.pitch, head.size, stride, out);
      if (++entry == head.capacity) entry = 0;
    }
  };
  if (head.type == EntryType::Int8) return read(static_cast<const int8_t*>(cache));
  if (head.type == EntryType::Fp16) return read(static_cast<const Half*>(cache));
  read(static_cast<const float*>(cache));
}

// Only a cache's entries lie side by side, and wait in memory.
[[gnu::always_inline]] inline void prefetch_entries(const HeadGroup& head, const void* cache,
                                                    int64_t first, int64_t count) {
  if (head.pitch != entry_size(head.type, head.size)) return;
  const int64_t bytes = head.pitch * value_bytes(head.type);
  for (int64_t at = first * bytes; at < (first + count) * bytes; at += 64) prefetch(cache, at);
}
