// The causal convolution and the scans, each for a run of channels over all of a step's tokens.

// The start of a token's state, which holds `size` values for each channel.
inline float* state_of(const Recurrence& step, int64_t token, int64_t size) {
  return step.state + step.slots[token] * step.channels * size;
}

inline void clear(float* x, int64_t count) { __builtin_memset(x, 0, count * sizeof(float)); }

void convolve(const Convolution& convolution, Range channels) {
  const Recurrence& step = convolution.step;
  const int64_t stride = step.channels;
  for (int64_t token = 0; token < step.tokens; ++token) {
    float* past = state_of(step, token, convolution.past);
    for (int64_t age = 0; step.positions[token] == 0 && age < convolution.past; ++age) {
      clear(past + age * stride + channels.begin, channels.end - channels.begin);
    }
    auto vector = [&](int64_t i, int64_t left) __attribute__((always_inline)) {
      Vec newer = load(step.x.data + token * step.x.stride + i, left);
      Vec y = newer * load(convolution.taps + convolution.past * stride + i, left);
      for (int64_t at = (convolution.past - 1) * stride + i; at >= 0; at -= stride) {
        const Vec older = load(past + at, left);
        y += older * load(convolution.taps + at, left);
        store(past + at, newer, left);
        newer = older;
      }
      if (convolution.bias) y += load(convolution.bias + i, left);
      store(step.y + token * stride + i, activate(convolution.activation, y), left);
    };
    int64_t i = channels.begin;
    for (; i + kLanes <= channels.end; i += kLanes) vector(i, kLanes);
    if (i < channels.end) vector(i, channels.end - i);
  }
}

// ln(1 + e^x) is max(x, 0) + 2 atanh(s), where s = e / (2 + e) and e = e^-|x|.
inline Vec softplus(Vec x) {
  const Vec e = exp_nonpositive((Vec)((Ints)x | INT32_MIN)), s = e / (2.0f + e), square = s * s;
  Vec series = splat(2.0f / 13);
  for (int power = 11; power > 0; power -= 2) series = series * square + 2.0f / power;
  return vmax(x, Vec{}) + s * series;
}

// What a run of at most kScanChannels channels knows of its heads and groups.
struct ScanRun {
  int64_t first, count, first_head, heads;
  int32_t head[kScanChannels];  // from first_head
  int64_t group_offset[kScanChannels];
  float skip[kScanChannels] = {};

  ScanRun(const Selection& scan, int64_t begin, int64_t end) : first(begin), count(end - begin) {
    const int64_t head_size = scan.step.channels / scan.heads;
    const int64_t group_size = scan.step.channels / scan.groups;
    first_head = first / head_size;
    // Counting spares a division for each channel, which decode would notice.
    int64_t own = 0, group = first / group_size;
    for (int64_t i = 0; i < count; ++i) {
      own += first + i == (first_head + own + 1) * head_size;
      group += first + i == (group + 1) * group_size;
      head[i] = static_cast<int32_t>(own);
      group_offset[i] = group * scan.size;
      if (scan.skip) skip[i] = scan.skip[first_head + own];
    }
    heads = own + 1;
  }
};

// Each head's step for one token, and its decay where that is one number.
inline void head_steps(const Selection& scan, const ScanRun& run, int64_t token, float* steps,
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

// `Size` is the state's size when it is known at compile time, or else 0.
template <bool OneDecay, int Size>
void scan_run(const Selection& scan, const ScanRun& run) {
  const Recurrence& step = scan.step;
  const int64_t size = Size ? Size : scan.size;
  float steps[kScanChannels], decays[kScanChannels];
  for (int64_t token = 0; token < step.tokens; ++token) {
    float* state = state_of(step, token, size) + run.first * size;
    if (step.positions[token] == 0) clear(state, run.count * size);
    head_steps(scan, run, token, steps, decays);
    const float* x = step.x.data + token * step.x.stride + run.first;
    const float* b = scan.b.data + token * scan.b.stride;
    const float* c = scan.c.data + token * scan.c.stride;

    auto advance = [&](int64_t channel) __attribute__((always_inline)) {
      const int64_t head = run.head[channel], group = run.group_offset[channel];
      const float* a = scan.a + (OneDecay ? 0 : (run.first_head + head) * size);
      const Vec length = splat(steps[head]), input = length * splat(x[channel]);
      const Vec one_decay = splat(OneDecay ? decays[head] : 0);
      float* own = state + channel * size;
      Vec total = {};
      auto vector = [&](int64_t n, int64_t left) __attribute__((always_inline)) {
        const Vec decay = OneDecay ? one_decay : exp_nonpositive(length * load(a + n, left));
        const Vec next = load(own + n, left) * decay + input * load(b + group + n, left);
        store(own + n, next, left);
        total += next * load(c + group + n, left);
      };
      int64_t n = 0;
      for (; n + kLanes <= size; n += kLanes) vector(n, kLanes);
      if (n < size) vector(n, size - n);
      return total;
    };
    for (int64_t i = 0; i < run.count; i += kLanes) {
      const int64_t left = run.count - i;
      Vec totals[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        totals[lane] = lane < left ? advance(i + lane) : Vec{};
      }
      Vec y = sum_each(totals) + load(run.skip + i) * load(x + i, left);
      if (scan.gate.data) {
        const float* gate = scan.gate.data + token * scan.gate.stride + run.first;
        y *= activate(Gate::Silu, load(gate + i, left));
      }
      store(step.y + token * step.channels + run.first + i, y, left);
    }
  }
}

void selective_scan(const Selection& scan, Range channels) {
  constexpr int kMambaSize = 16;
  for (int64_t first = channels.begin; first < channels.end; first += kScanChannels) {
    const ScanRun run(scan, first, lesser(channels.end, first + kScanChannels));
    if (scan.one_decay) {
      scan_run<true, 0>(scan, run);
    } else if (scan.size == kMambaSize) {
      scan_run<false, kMambaSize>(scan, run);
    } else {
      scan_run<false, 0>(scan, run);
    }
  }
}

inline float dot(const float* a, const float* b, int64_t size) {
  Vec total = {};
  for (int64_t i = 0; i < size; i += kLanes) total += load(a + i, size - i) * load(b + i, size - i);
  return sum(total);
}

void modal_scan(const Modes& scan, Range channels, float* mixed) {
  const Recurrence& step = scan.step;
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
        Vec real = u * cos - v * sin, imaginary = u * sin + v * cos;
        for (int64_t r = 0; r <= scan.rank; ++r) {
          real += mixed[r] * load(added + r * size + re, left);
          imaginary += mixed[r] * load(added + r * size + im, left);
        }
        store(state + re, real, left);
        store(state + im, imaginary, left);
        total += real * load(c + re, left) + imaginary * load(c + im, left);
      }
      step.y[token * step.channels + channel] = sum(total);
    }
  }
}
