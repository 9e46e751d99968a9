// Matmuls on the session's threads.
#pragma once

#include "cpu/common/kernels.h"
#include "ort/node.h"

namespace edgellm {

// One token's activations, in the form that `weight` is multiplied with.
int64_t prepared_bytes(const Matrix& weight);
void prepare_row(const cpu::Kernels& kernels, const float* row, const Norm& norm,
                 const Matrix& weight, void* prepared);

// The same for all tokens. The result lasts until this thread's next call.
const void* prepare_rows(const Context& context, const cpu::Kernels& kernels, Rows x,
                         int64_t tokens, const Norm& norm, const Matrix& weight);

void multiply_all(const Context& context, const cpu::Kernels& kernels,
                  const cpu::MatmulArgs* matmuls, int64_t count);

}  // namespace edgellm
