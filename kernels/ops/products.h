// Matrix products on the session's threads.
#pragma once

#include "cpu/kernels.h"
#include "ort/node.h"

namespace edgellm {

// An optional RMS norm that activations pass on their way to a product.
struct Norm {
  const float* weight;
  float epsilon;
};

// One token's activations, in the form that `weight` is multiplied with.
int64_t prepared_bytes(const cpu::Matrix& weight);
void prepare_row(const cpu::Kernels& kernels, const float* row, Norm norm,
                 const cpu::Matrix& weight, void* prepared);

// The same for all tokens. The result lasts until this thread's next call.
const void* prepare_rows(const Context& context, const cpu::Kernels& kernels, cpu::Rows x,
                         int64_t tokens, Norm norm, const cpu::Matrix& weight);

struct Job {
  cpu::Product product;
  int64_t tokens;
};

void multiply_all(const Context& context, const cpu::Kernels& kernels, const Job* jobs,
                  int64_t count);

}  // namespace edgellm
