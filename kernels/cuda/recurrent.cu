// The convolution and the scans. Channels are independent, and a block has a few of them.
#include "cuda/common.cuh"

namespace edgellm::cuda {
namespace {

constexpr int kLanes = 16;  // threads that share a channel
constexpr int kChannels = kThreads / kLanes;

// The sum over a channel's lanes, in each of them. Every thread of the warp must call it.
__device__ float sum_lanes(float x) {
  for (int distance = kLanes / 2; distance; distance /= 2) {
    x += __shfl_xor_sync(0xffffffffu, x, distance);
  }
  return x;
}

__device__ bool has_slot(const RecurrentStep& step, int64_t token) {
  return step.slots[token] >= 0 && step.slots[token] < step.slot_count;
}

// Threads past the last channel stay, since the sums need them, and write nothing.
struct Lane {
  int64_t channel;
  int index;
  bool used;

  __device__ explicit Lane(const RecurrentStep& step)
      : channel(thread_index() / kLanes),
        index(threadIdx.x % kLanes),
        used(channel < step.channels) {
    if (!used) channel = 0;
  }

  __device__ void write(const RecurrentStep& step, int64_t token, float y) const {
    if (!used || index) return;
    step.y[token * step.channels + channel] = has_slot(step, token) ? y : not_a_number();
  }
};

// Walks back through one channel's inputs: those of the step, and then those in the state.
struct History {
  const ConvArgs& conv;
  int64_t slot, channel;
  int64_t at;  // a token, or if negative, a row from the state's end

  __device__ float* state() const {
    return conv.step.state + slot * conv.past * conv.step.channels + channel;
  }

  __device__ float value() const {
    const RecurrentStep& step = conv.step;
    return at >= 0 ? step.x.data[at * step.x.stride + channel]
                   : state()[(conv.past + at) * step.channels];
  }

  // False at the start of the sequence.
  __device__ bool go_back() {
    if (at >= 0 && conv.step.positions[at] == 0) return false;
    for (--at; at >= 0 && conv.step.slots[at] != slot;) --at;
    return true;
  }
};

__device__ bool is_last_of_its_slot(const RecurrentStep& step, int64_t token) {
  int64_t next = token + 1;
  while (next < step.tokens && step.slots[next] != step.slots[token]) ++next;
  return next == step.tokens;
}

// No output depends on another, so a channel's lanes share out the tokens.
__global__ void convolve_channels(ConvArgs conv) {
  const RecurrentStep& step = conv.step;
  const int64_t channels = step.channels, past = conv.past;
  const int64_t channel = int64_t{blockIdx.x} * kChannels + threadIdx.x % kChannels;
  const int64_t first = channel < channels ? threadIdx.x / kChannels : step.tokens;
  for (int64_t token = first; token < step.tokens; token += kLanes) {
    float y = not_a_number();
    if (has_slot(step, token)) {
      History history{conv, step.slots[token], channel, token};
      y = conv.bias ? conv.bias[channel] : 0;
      int64_t tap = past;
      do {
        y += history.value() * conv.taps[tap * channels + channel];
      } while (tap-- && history.go_back());
    }
    step.y[token * channels + channel] = activate(conv.activation, y);
  }
  __syncthreads();
  for (int64_t token = first; token < step.tokens; token += kLanes) {
    if (!has_slot(step, token) || !is_last_of_its_slot(step, token)) continue;
    // Oldest first, since a row may take the value of a newer one.
    for (int64_t row = 0; row < past; ++row) {
      History history{conv, step.slots[token], channel, token};
      bool began = true;
      for (int64_t age = past - 1 - row; age && began; --age) began = history.go_back();
      history.state()[row * channels] = began ? history.value() : 0;
    }
  }
}

__device__ float step_length(const ScanArgs& scan, int64_t token, int64_t head) {
  if (!scan.steps.data) return 1;
  const float x = scan.steps.data[token * scan.steps.stride + head] +
                  (scan.step_bias ? scan.step_bias[head] : 0);
  const float length = x > 20 ? x : log1pf(expf(x));
  return length < scan.low ? scan.low : length > scan.high ? scan.high : length;
}

// Takes a run of up to kLanes tokens of one sequence at a time. Each lane prepares and finishes one
// of the tokens, and in between carries its part of the state through them all in a register.
__global__ void scan_selectively(ScanArgs scan) {
  __shared__ float lengths[kChannels][kLanes], inputs[kChannels][kLanes];
  __shared__ float parts[kChannels][kLanes][kLanes + 1];  // padded against bank conflicts
  __shared__ bool goes_on[kLanes];
  const RecurrentStep& step = scan.step;
  const Lane lane(step);
  const int local = threadIdx.x / kLanes;
  const int64_t size = scan.size, head = lane.channel / (step.channels / scan.heads);
  const int64_t group = lane.channel / (step.channels / scan.groups);
  for (int64_t first = 0; first < step.tokens;) {
    const int64_t token = first + lane.index < step.tokens ? first + lane.index : first;
    const int64_t slot = step.slots[first];
    const bool live = lane.used && has_slot(step, first), fresh = step.positions[first] == 0;
    const float x = step.x.data[token * step.x.stride + lane.channel];
    const float gate = scan.gate.data ? scan.gate.data[token * scan.gate.stride + lane.channel] : 0;
    const float skip = scan.skip ? scan.skip[head] : 0;
    const float length = step_length(scan, token, head);
    lengths[local][lane.index] = scan.one_decay ? expf(length * scan.a[head]) : length;
    inputs[local][lane.index] = length * x;
    if (!local) {
      goes_on[lane.index] = token > first && step.slots[token] == slot && step.positions[token];
    }
    __syncthreads();
    int count = 1;
    while (count < kLanes && goes_on[count]) ++count;

    float sums[kLanes] = {};
    for (int64_t i = lane.index; live && i < size; i += kLanes) {
      float* state = step.state + (slot * step.channels + lane.channel) * size + i;
      const float* b_at = scan.b.data + first * scan.b.stride + group * size + i;
      const float* c_at = scan.c.data + first * scan.c.stride + group * size + i;
      const float a = scan.one_decay ? 0 : scan.a[head * size + i];
      float value = fresh ? 0 : *state, b[kLanes], c[kLanes];
#pragma unroll
      for (int t = 0; t < kLanes; ++t) {  // all loads first, so that they overlap
        b[t] = t < count ? b_at[t * scan.b.stride] : 0;
        c[t] = t < count ? c_at[t * scan.c.stride] : 0;
      }
#pragma unroll
      for (int t = 0; t < kLanes; ++t) {
        if (t >= count) break;
        const float decay = scan.one_decay ? lengths[local][t] : expf(lengths[local][t] * a);
        value = value * decay + inputs[local][t] * b[t];
        sums[t] += value * c[t];
      }
      *state = value;
    }
#pragma unroll
    for (int t = 0; t < kLanes; ++t) parts[local][t][lane.index] = sums[t];
    __syncthreads();

    if (lane.used && lane.index < count) {
      float y = scan.skip ? skip * x : 0;
      for (int i = 0; i < kLanes; ++i) y += parts[local][lane.index][i];
      if (scan.gate.data) y *= activate(Gate::Silu, gate);
      step.y[token * step.channels + lane.channel] = live ? y : not_a_number();
    }
    first += count;
  }
}

// A value of the state is only ever touched by one thread, so no barrier is needed.
__global__ void scan_modes(ModalScanArgs scan) {
  const RecurrentStep& step = scan.step;
  const Lane lane(step);
  const int64_t modes = scan.modes, size = 2 * modes;
  const float* poles = scan.system + lane.channel * (3 + 2 * scan.rank) * size;
  const float *c = poles + size, *b = c + size, *left = b + size, *right = left + scan.rank * size;
  for (int64_t token = 0; token < step.tokens; ++token) {
    const bool live = lane.used && has_slot(step, token), fresh = step.positions[token] == 0;
    float* state =
        step.state + ((live ? step.slots[token] : 0) * step.channels + lane.channel) * size;
    float mixed[kMaxRank], y = 0;
    for (int64_t r = 0; r < scan.rank; ++r) {
      float part = 0;
      for (int64_t i = lane.index; live && !fresh && i < modes; i += kLanes) {
        part += right[r * size + i] * state[i] + right[r * size + modes + i] * state[modes + i];
      }
      mixed[r] = sum_lanes(part);
    }
    const float x = step.x.data[token * step.x.stride + lane.channel];
    for (int64_t i = lane.index, j = modes + i; live && i < modes; i += kLanes, j += kLanes) {
      const float u = fresh ? 0 : state[i], v = fresh ? 0 : state[j];
      float real = u * poles[i] - v * poles[j] + x * b[i];
      float imaginary = u * poles[j] + v * poles[i] + x * b[j];
      for (int64_t r = 0; r < scan.rank; ++r) {
        real += left[r * size + i] * mixed[r];
        imaginary += left[r * size + j] * mixed[r];
      }
      state[i] = real;
      state[j] = imaginary;
      y += real * c[i] + imaginary * c[j];
    }
    lane.write(step, token, sum_lanes(y));
  }
}

}  // namespace

void copy(void* to, const void* from, size_t bytes, void* stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice,
                        static_cast<cudaStream_t>(stream)));
}

void convolve(const ConvArgs& conv, void* stream) {
  launch(convolve_channels, ceil_div(conv.step.channels, kChannels), conv, stream);
}

void selective_scan(const ScanArgs& scan, void* stream) {
  launch(scan_selectively, ceil_div(scan.step.channels * kLanes, kThreads), scan, stream);
}

void modal_scan(const ModalScanArgs& modes, void* stream) {
  launch(scan_modes, ceil_div(modes.step.channels * kLanes, kThreads), modes, stream);
}

}  // namespace edgellm::cuda
