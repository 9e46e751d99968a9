// The ops that both libraries have. Each reads its attributes, checks its inputs and makes its
// outputs here, and leaves only the arithmetic to the provider.
#pragma once

#include "ops/operands.h"

namespace edgellm {

class ConvolutionNode : public Kernel {
 public:
  explicit ConvolutionNode(const Attributes& attributes);
  cpu::Convolution checked(const Context& context) const;

 private:
  int64_t x_offset_;
  cpu::Gate activation_;
};

class SelectionNode : public Kernel {
 public:
  explicit SelectionNode(const Attributes& attributes);
  cpu::Selection checked(const Context& context) const;

 protected:
  int64_t rank_;  // if not 0, the steps come as that many columns, and a product widens them

 private:
  int64_t groups_, x_offset_, b_offset_, c_offset_, steps_offset_, gate_offset_;
  float low_, high_;
};

class ModesNode : public Kernel {
 public:
  explicit ModesNode(const Attributes&) {}
  cpu::Modes checked(const Context& context) const;
};

class MixtureNode : public Kernel {
 public:
  explicit MixtureNode(const Attributes& attributes);
  cpu::Mixture checked(const Context& context) const;

 private:
  int64_t count_, inner_;
  cpu::Gate activation_;
  bool gated_;
  float epsilon_;
};

using Create = std::unique_ptr<Kernel> (*)(const Attributes&);
OpDefinition define_convolution(Create create);
OpDefinition define_selection(Create create);
OpDefinition define_modes(Create create);
// ONNX Runtime cannot infer an output's type from two inputs of open type, so each has a name.
OpDefinition define_mixture(Type weight, Create create);

}  // namespace edgellm
