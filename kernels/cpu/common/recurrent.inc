// The causal convolution and the scans, each for a run of channels over all of a step's tokens.

constexpr int64_t kLineFloats = 16;
constexpr uintptr_t kScanPrefetchBytes = 2048;

// The start of a token's state, which holds `size` values for each channel.
inline float* state_of(const RecurrentStep& step, int64_t token, int64_t size) {
  return step.state + step.slots[token] * step.channels * size;
}

void convolve(const ConvArgs& conv, Range channels) {
  const RecurrentStep& step = conv.step;
  const int64_t stride = step.channels;
  // These rows are too short for the CPU to see that they are read in order.
  for (int64_t i = channels.begin; step.tokens && i < channels.end; i += kLineFloats) {
    for (int64_t row = 0; row <= conv.past; ++row) {
      prefetch(conv.taps + row * stride + i, 0);
      if (row < conv.past) prefetch(state_of(step, 0, conv.past) + row * stride + i, 0);
    }
  }
  for (int64_t token = 0; token < step.tokens; ++token) {
    float* past = state_of(step, token, conv.past);
    for (int64_t age = 0; step.positions[token] == 0 && age < conv.past; ++age) {
      clear(past + age * stride + channels.begin, channels.end - channels.begin);
    }
    if (step.tokens > 1) {
      const int64_t count = channels.end - channels.begin;
      prefetch_row(step.x.data + token * step.x.stride + channels.begin, count, step.x.stride);
      prefetch_row(step.y + token * stride + channels.begin, count, stride);
    }
    auto vector = [&](int64_t i, int64_t left) __attribute__((always_inline)) {
      Vec newer = load(step.x.data + token * step.x.stride + i, left);
      Vec y = newer * load(conv.taps + conv.past * stride + i, left);
      for (int64_t at = (conv.past - 1) * stride + i; at >= 0; at -= stride) {
        const Vec older = load(past + at, left);
        y = mul_add(older, load(conv.taps + at, left), y);
        store(past + at, newer, left);
        newer = older;
      }
      if (conv.bias) y += load(conv.bias + i, left);
      store(step.y + token * stride + i, activate(conv.activation, y), left);
    };
    int64_t i = channels.begin;
    for (; i + kLanes <= channels.end; i += kLanes) vector(i, kLanes);
    if (i < channels.end) vector(i, channels.end - i);
  }
}

// What a run of at most kScanChannels channels knows of its heads and groups.
struct ScanRun {
  int64_t first, count, first_head, heads;
  int32_t head[kScanChannels];  // from first_head
  int64_t group_offset[kScanChannels];
  float skip[kScanChannels] = {};

  ScanRun(const ScanArgs& scan, int64_t begin, int64_t end) : first(begin), count(end - begin) {
    const int64_t head_size = scan.step.channels / scan.heads;
    const int64_t group_size = scan.step.channels / scan.groups;
    first_head = first / head_size;
    // Counting spares a division for each channel, which decode would notice.
    int64_t head_index = 0, group = first / group_size;
    for (int64_t i = 0; i < count; ++i) {
      head_index += first + i == (first_head + head_index + 1) * head_size;
      group += first + i == (group + 1) * group_size;
      head[i] = static_cast<int32_t>(head_index);
      group_offset[i] = group * scan.size;
      if (scan.skip) skip[i] = scan.skip[first_head + head_index];
    }
    heads = head_index + 1;
  }
};

// Each head's step for one token, and its decay where that is one number.
inline void head_steps(const ScanArgs& scan, const ScanRun& run, int64_t token, float* steps,
                       float* decays) {
  for (int64_t i = 0; i < run.heads; i += kLanes) {
    const int64_t head = run.first_head + i, left = run.heads - i;
    Vec step = splat(1);
    if (scan.steps.data) {
      step = load(scan.steps.data + token * scan.steps.stride + head, left);
      step = softplus(scan.step_bias ? step + load(scan.step_bias + head, left) : step);
      step = step < scan.low ? splat(scan.low) : step > scan.high ? splat(scan.high) : step;
    }
    store(steps + i, step);
    if (scan.one_decay) store(decays + i, exp_nonpositive(step * load(scan.a + head, left)));
  }
}

// `Size` is 0, or else the state's size in a scan with a head for each channel and one group.
template <bool OneDecay, int Size>
void scan_run(const ScanArgs& scan, const ScanRun& run) {
  constexpr int kTogether = kLanes > 8 ? 8 : 4;
  const RecurrentStep& step = scan.step;
  const int64_t size = Size ? Size : scan.size, count = run.count;
  const float* a = scan.a + (OneDecay ? 0 : run.first_head * size);
  float steps[kScanChannels], decays[kScanChannels], read[kScanChannels];
  float inputs[kScanChannels] = {}, rates[kScanChannels] = {};
  for (int64_t token = 0; token < step.tokens; ++token) {
    float* state = state_of(step, token, size) + run.first * size;
    if (step.positions[token] == 0) clear(state, count * size);
    const float* x = step.x.data + token * step.x.stride + run.first;
    const float* b = scan.b.data + token * scan.b.stride;
    const float* c = scan.c.data + token * scan.c.stride;
    if (step.tokens > 1) {
      auto fetch = [&](Rows rows, int64_t first, int64_t columns) __attribute__((always_inline)) {
        if (rows.data) prefetch_row(rows.data + token * rows.stride + first, columns, rows.stride);
      };
      fetch(step.x, run.first, count), fetch(scan.gate, run.first, count);
      fetch({step.y, step.channels}, run.first, count),
          fetch(scan.steps, run.first_head, run.heads);
    }
    head_steps(scan, run, token, steps, decays);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t head = Size ? i : run.head[i];
      inputs[i] = steps[head] * x[i];
      rates[i] = OneDecay ? decays[head] : steps[head] * kLog2E;
    }

    auto advance = [&](auto together, int64_t first, Vec* totals) __attribute__((always_inline)) {
      constexpr int kCount = together.value;
      Vec sums[kCount] = {};
      auto vectors = [&](int64_t n, int64_t left) __attribute__((always_inline)) {
        Vec kept[kCount];
        for (int i = 0; i < kCount; ++i) {
          kept[i] = splat(rates[first + i]);
          if (!OneDecay)
            kept[i] *= load(a + (Size ? first + i : run.head[first + i]) * size + n, left);
        }
        if (!OneDecay) exp2_each<kCount>(kept);
        for (int i = 0; i < kCount; ++i) {
          const int64_t shared = n + (Size ? 0 : run.group_offset[first + i]);
          float* channel_state = state + (first + i) * size + n;
          const Vec next = mul_add(load(channel_state, left), kept[i],
                                   inputs[first + i] * load(b + shared, left));
          store(channel_state, next, left);
          sums[i] = Size == kLanes ? next * load(c + shared)
                                   : mul_add(next, load(c + shared, left), sums[i]);
        }
      };
      int64_t n = 0;
      for (; n + kLanes <= size; n += kLanes) vectors(n, kLanes);
      if (n < size) vectors(n, size - n);
      for (int i = 0; i < kCount; ++i) totals[i] = sums[i];
    };
    for (int64_t i = 0; i < count; i += kLanes) {
      const int64_t left = count - i;
      // The weights that passed since the last step have pushed both out of the cache.
      for (int64_t at = i * size; token == 0 && at < (i + kLanes) * size; at += kLineFloats) {
        prefetch(state, at * sizeof(float) + kScanPrefetchBytes);
        if (Size) prefetch(a, at * sizeof(float) + kScanPrefetchBytes);
      }
      Vec totals[kLanes];
      if (left >= kLanes) {
        for (int at = 0; at < kLanes; at += kTogether)
          advance(Count<kTogether>(), i + at, totals + at);
      } else {
        for (Vec& total : totals) total = Vec{};
        for (int at = 0; at < left; ++at) advance(Count<1>(), i + at, totals + at);
      }
      store(read + i, sum_each(totals));
    }
    for (int64_t i = 0; i < count; i += kLanes) {
      const int64_t left = count - i;
      Vec y = mul_add(load(run.skip + i), load(x + i, left), load(read + i));
      if (scan.gate.data) {
        const float* gate = scan.gate.data + token * scan.gate.stride + run.first;
        y *= activate(Gate::Silu, load(gate + i, left));
      }
      store(step.y + token * step.channels + run.first + i, y, left);
    }
  }
}

void selective_scan(const ScanArgs& scan, Range channels) {
  constexpr int kMambaSize = 16;
  for (int64_t first = channels.begin; first < channels.end; first += kScanChannels) {
    const ScanRun run(scan, first, lesser(channels.end, first + kScanChannels));
    if (scan.one_decay) {
      scan_run<true, 0>(scan, run);
    } else if (scan.size == kMambaSize && scan.heads == scan.step.channels && scan.groups == 1) {
      scan_run<false, kMambaSize>(scan, run);
    } else {
      scan_run<false, 0>(scan, run);
    }
  }
}

void modal_scan(const ModalScanArgs& scan, Range channels, float* mixed) {
  const RecurrentStep& step = scan.step;
  const int64_t modes = scan.modes, size = 2 * modes;
  for (int64_t token = 0; token < step.tokens; ++token) {
    for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
      const float *poles = scan.system + channel * (3 + 2 * scan.rank) * size, *c = poles + size;
      // b is the first of the vectors that are added, and x is its weight.
      const float *added = c + size, *read = added + (1 + scan.rank) * size;
      float* state = state_of(step, token, size) + channel * size;
      if (step.positions[token] == 0) clear(state, size);
      mixed[0] = step.x.data[token * step.x.stride + channel];
      for (int64_t r = 0; r < scan.rank; ++r) mixed[1 + r] = dot(read + r * size, state, size);

      Vec total = {};
      for (int64_t re = 0, im = modes; re < modes; re += kLanes, im += kLanes) {
        const int64_t left = modes - re;
        const Vec u = load(state + re, left), v = load(state + im, left);
        const Vec cos = load(poles + re, left), sin = load(poles + im, left);
        Vec real = mul_add(u, cos, -v * sin), imaginary = mul_add(u, sin, v * cos);
        for (int64_t r = 0; r <= scan.rank; ++r) {
          real = mul_add(mixed[r], load(added + r * size + re, left), real);
          imaginary = mul_add(mixed[r], load(added + r * size + im, left), imaginary);
        }
        store(state + re, real, left);
        store(state + im, imaginary, left);
        total += mul_add(real, load(c + re, left), imaginary * load(c + im, left));
      }
      step.y[token * step.channels + channel] = sum(total);
    }
  }
}
