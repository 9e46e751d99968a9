// The convolution and the scans. Channels are independent, and each walks the tokens in order.
// A value of the state is only ever touched by one thread, so no barrier is needed.
#include "cuda/common.cuh"

namespace edgellm::cuda {
namespace {

constexpr int kLanes = 16;  // threads that share a channel's state

// The sum over a channel's lanes, in each of them. Every thread of the warp must call it.
__device__ float sum_lanes(float x) {
  for (int distance = kLanes / 2; distance; distance /= 2) {
    x += __shfl_xor_sync(0xffffffffu, x, distance);
  }
  return x;
}

__device__ bool has_slot(const cpu::Recurrence& step, int64_t token) {
  return step.slots[token] >= 0 && step.slots[token] < step.slot_count;
}

// Threads past the last channel stay, since the sums need them, and write nothing.
struct Lane {
  int64_t channel;
  int index;
  bool used;

  __device__ explicit Lane(const cpu::Recurrence& step)
      : channel(thread_index() / kLanes),
        index(threadIdx.x % kLanes),
        used(channel < step.channels) {
    if (!used) channel = 0;
  }

  __device__ void write(const cpu::Recurrence& step, int64_t token, float y) const {
    if (!used || index) return;
    step.y[token * step.channels + channel] = has_slot(step, token) ? y : not_a_number();
  }
};

__global__ void convolve_channels(cpu::Convolution convolution) {
  const cpu::Recurrence& step = convolution.step;
  const int64_t channel = thread_index(), channels = step.channels, past = convolution.past;
  if (channel >= channels) return;
  const float* taps = convolution.taps + channel;
  for (int64_t token = 0; token < step.tokens; ++token) {
    float y = not_a_number();
    if (has_slot(step, token)) {
      float* state = step.state + step.slots[token] * past * channels + channel;
      const bool fresh = step.positions[token] == 0;
      float later = step.x.data[token * step.x.stride + channel];
      y = later * taps[past * channels] + (convolution.bias ? convolution.bias[channel] : 0);
      for (int64_t at = (past - 1) * channels; at >= 0; at -= channels) {
        const float value = fresh ? 0 : state[at];
        y += value * taps[at];
        state[at] = later;
        later = value;
      }
    }
    step.y[token * channels + channel] = activate(convolution.activation, y);
  }
}

__device__ float step_length(const cpu::Selection& scan, int64_t token, int64_t head) {
  if (!scan.steps.data) return 1;
  const float x = scan.steps.data[token * scan.steps.stride + head] +
                  (scan.step_bias ? scan.step_bias[head] : 0);
  const float length = x > 20 ? x : log1pf(expf(x));
  return length < scan.low ? scan.low : length > scan.high ? scan.high : length;
}

__global__ void scan_selectively(cpu::Selection scan) {
  const cpu::Recurrence& step = scan.step;
  const Lane lane(step);
  const int64_t size = scan.size, head = lane.channel / (step.channels / scan.heads);
  const int64_t group = lane.channel / (step.channels / scan.groups);
  for (int64_t token = 0; token < step.tokens; ++token) {
    const float x = step.x.data[token * step.x.stride + lane.channel];
    float y = 0;
    if (lane.used && has_slot(step, token)) {
      float* state = step.state + (step.slots[token] * step.channels + lane.channel) * size;
      const float* b = scan.b.data + token * scan.b.stride + group * size;
      const float* c = scan.c.data + token * scan.c.stride + group * size;
      const float length = step_length(scan, token, head);
      const float shared_decay = scan.one_decay ? expf(length * scan.a[head]) : 0;
      const bool fresh = step.positions[token] == 0;
      for (int64_t i = lane.index; i < size; i += kLanes) {
        const float decay = scan.one_decay ? shared_decay : expf(length * scan.a[head * size + i]);
        const float next = (fresh ? 0 : state[i] * decay) + length * x * b[i];
        state[i] = next;
        y += next * c[i];
      }
    }
    y = sum_lanes(y) + (scan.skip ? scan.skip[head] * x : 0);
    if (scan.gate.data) {
      y *= activate(cpu::Gate::Silu, scan.gate.data[token * scan.gate.stride + lane.channel]);
    }
    lane.write(step, token, y);
  }
}

__global__ void scan_modes(cpu::Modes scan) {
  const cpu::Recurrence& step = scan.step;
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

void convolve(const cpu::Convolution& convolution, void* stream) {
  launch(convolve_channels, cpu::ceil_div(convolution.step.channels, kThreads), convolution,
         stream);
}

void selective_scan(const cpu::Selection& selection, void* stream) {
  launch(scan_selectively, cpu::ceil_div(selection.step.channels * kLanes, kThreads), selection,
         stream);
}

void modal_scan(const cpu::Modes& modes, void* stream) {
  launch(scan_modes, cpu::ceil_div(modes.step.channels * kLanes, kThreads), modes, stream);
}

}  // namespace edgellm::cuda
