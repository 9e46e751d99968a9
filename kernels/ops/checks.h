// The ops that both libraries have. Each reads its attributes, checks its inputs and makes its
// outputs here, and leaves only the arithmetic to the target.
#pragma once

#include "ops/operands.h"

namespace edgellm {

class CausalConvNode : public Kernel {
 public:
  using Op = schema::CausalConv;
  explicit CausalConvNode(const Attributes& attributes);
  ConvArgs checked(const Context& context) const;

 private:
  int64_t x_offset_;
  Gate activation_;
};

class SelectiveScanNode : public Kernel {
 public:
  using Op = schema::SelectiveScan;
  explicit SelectiveScanNode(const Attributes& attributes);
  ScanArgs checked(const Context& context) const;

 protected:
  int64_t rank_;  // if not 0, the steps come as that many columns, and a matmul widens them

 private:
  int64_t groups_, x_offset_, b_offset_, c_offset_, steps_offset_, gate_offset_;
  float low_, high_;
};

class ModalScanNode : public Kernel {
 public:
  using Op = schema::ModalScan;
  explicit ModalScanNode(const Attributes&) {}
  ModalScanArgs checked(const Context& context) const;
};

class ExpertsNode : public Kernel {
 public:
  using Op = schema::Experts;
  explicit ExpertsNode(const Attributes& attributes);
  MoeArgs checked(const Context& context) const;

 private:
  int64_t count_, inner_;
  Gate activation_;
  bool gated_;
  float epsilon_;
};

}  // namespace edgellm
