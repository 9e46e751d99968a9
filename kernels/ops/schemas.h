// Generated from edgellm/ops by `python kernels/generate_schemas.py`. Do not edit.
// clang-format off
#pragma once

#include "ort/node.h"

namespace edgellm::schema {

struct Activation {
  static constexpr Input x{0};
  static constexpr Attribute<int64_t> kind{"kind", {}};
  static std::vector<Signature> signatures() {
    return {
      {"Activation", {Type::Float}, 1, {Type::Float},
       {kind}, {}},
    };
  }
};

struct Attention {
  static constexpr Input q{0};
  static constexpr Input keys{1};
  static constexpr Input values{2};
  static constexpr Input slots{3};
  static constexpr Input positions{4};
  static constexpr Input cos{5};
  static constexpr Input sin{6};
  static constexpr Input buckets{7};
  static constexpr Input query_bias{8};
  static constexpr Input q_norm{9};
  static constexpr Attribute<float> scale{"scale", {}};
  static constexpr Attribute<int64_t> window{"window", {}};
  static constexpr Attribute<float> epsilon{"epsilon", float(0.0)};
  static constexpr Attribute<int64_t> quantized{"quantized", int64_t(0)};
  static constexpr Attribute<int64_t> query_offset{"query_offset", int64_t(0)};
  static constexpr Attribute<int64_t> heads{"heads", {}};
  static std::vector<Signature> signatures() {
    return {
      {"Attention", {Type::Float, Type::Any, Type::Any, Type::Int64, Type::Int64, Type::Float, Type::Float, Type::Float, Type::Float, Type::Float}, 5, {Type::Float},
       {window, quantized, query_offset, heads}, {scale, epsilon}},
    };
  }
};

struct BatchMatmul {
  static constexpr Input a{0};
  static constexpr Input b{1};
  static std::vector<Signature> signatures() {
    return {
      {"BatchMatmul", {Type::Float, Type::Float}, 2, {Type::Float},
       {}, {}},
    };
  }
};

struct BucketMates {
  static constexpr Input buckets{0};
  static constexpr Input slots{1};
  static constexpr Input positions{2};
  static constexpr Input lengths{3};
  static constexpr Attribute<int64_t> rounds{"rounds", {}};
  static constexpr Attribute<int64_t> chunk{"chunk", {}};
  static constexpr Attribute<int64_t> before{"before", {}};
  static constexpr Attribute<int64_t> multiple{"multiple", {}};
  static constexpr Attribute<int64_t> least{"least", {}};
  static std::vector<Signature> signatures() {
    return {
      {"BucketMates", {Type::Any, Type::Int64, Type::Int64, Type::Int64}, 4, {Type::Int64},
       {rounds, chunk, before, multiple, least}, {}},
    };
  }
};

struct CausalConv {
  static constexpr Input x{0};
  static constexpr Input state{1};
  static constexpr Input slots{2};
  static constexpr Input positions{3};
  static constexpr Input taps{4};
  static constexpr Input bias{5};
  static constexpr Attribute<int64_t> activation{"activation", {}};
  static constexpr Attribute<int64_t> x_offset{"x_offset", int64_t(0)};
  static std::vector<Signature> signatures() {
    return {
      {"CausalConv", {Type::Float, Type::Float, Type::Int64, Type::Int64, Type::Float, Type::Float}, 5, {Type::Float, Type::Float},
       {activation, x_offset}, {}},
    };
  }
};

struct Columns {
  static constexpr Input x{0};
  static constexpr Attribute<int64_t> start{"start", {}};
  static constexpr Attribute<int64_t> stop{"stop", {}};
  static std::vector<Signature> signatures() {
    return {
      {"Columns", {Type::Float}, 1, {Type::Float},
       {start, stop}, {}},
    };
  }
};

struct Elementwise {
  static constexpr Input x{0};
  static constexpr Attribute<int64_t> function{"function", {}};
  static std::vector<Signature> signatures() {
    return {
      {"Elementwise", {Type::Float}, 1, {Type::Float},
       {function}, {}},
    };
  }
};

struct Embedding {
  static constexpr Input ids{0};
  static constexpr Input weight{1};
  static constexpr Input scales{2};
  static constexpr Attribute<int64_t> rows{"rows", {}};
  static constexpr Attribute<int64_t> width{"width", {}};
  static std::vector<Signature> signatures() {
    return {
      {"Embedding", {Type::Int64, Type::Any, Type::Half}, 2, {Type::Float},
       {rows, width}, {}},
    };
  }
};

struct Experts {
  static constexpr Input x{0};
  static constexpr Input expert_ids{1};
  static constexpr Input routing_weights{2};
  static constexpr Input up{3};
  static constexpr Input down{4};
  static constexpr Input up_scales{5};
  static constexpr Input down_scales{6};
  static constexpr Input norm{7};
  static constexpr Input residual{8};
  static constexpr Attribute<int64_t> count{"count", {}};
  static constexpr Attribute<int64_t> activation{"activation", {}};
  static constexpr Attribute<int64_t> gated{"gated", {}};
  static constexpr Attribute<float> limit{"limit", float(0.0)};
  static constexpr Attribute<float> epsilon{"epsilon", float(0.0)};
  static constexpr Attribute<int64_t> inner{"inner", {}};
  static std::vector<Signature> signatures() {
    return {
      {"Experts", {Type::Float, Type::Int64, Type::Float, Type::Float, Type::Float, Type::Half, Type::Half, Type::Float, Type::Float}, 5, {Type::Float},
       {count, activation, gated, inner}, {limit, epsilon}},
      {"ExpertsHalf", {Type::Float, Type::Int64, Type::Float, Type::Half, Type::Half, Type::Half, Type::Half, Type::Float, Type::Float}, 5, {Type::Float},
       {count, activation, gated, inner}, {limit, epsilon}},
      {"ExpertsPacked", {Type::Float, Type::Int64, Type::Float, Type::Uint8, Type::Uint8, Type::Half, Type::Half, Type::Float, Type::Float}, 5, {Type::Float},
       {count, activation, gated, inner}, {limit, epsilon}},
    };
  }
};

struct FullAttention {
  static constexpr Input q{0};
  static constexpr Input k{1};
  static constexpr Input v{2};
  static constexpr Input starts{3};
  static constexpr Input spans{4};
  static constexpr Input buckets{5};
  static constexpr Input query_bias{6};
  static constexpr Input key_bias{7};
  static constexpr Attribute<int64_t> heads{"heads", {}};
  static constexpr Attribute<float> scale{"scale", {}};
  static constexpr Attribute<int64_t> query_offset{"query_offset", int64_t(0)};
  static constexpr Attribute<int64_t> key_offset{"key_offset", int64_t(0)};
  static constexpr Attribute<int64_t> value_offset{"value_offset", int64_t(0)};
  static constexpr Attribute<int64_t> head_size{"head_size", {}};
  static std::vector<Signature> signatures() {
    return {
      {"FullAttention", {Type::Float, Type::Float, Type::Float, Type::Int64, Type::Int64, Type::Float, Type::Float, Type::Float}, 5, {Type::Float},
       {heads, query_offset, key_offset, value_offset, head_size}, {scale}},
    };
  }
};

struct Gate {
  static constexpr Input x{0};
  static constexpr Attribute<int64_t> kind{"kind", {}};
  static std::vector<Signature> signatures() {
    return {
      {"Gate", {Type::Float}, 1, {Type::Float},
       {kind}, {}},
    };
  }
};

struct Linear {
  static constexpr Input x{0};
  static constexpr Input weight{1};
  static constexpr Input scales{2};
  static constexpr Input bias{3};
  static constexpr Input norm{4};
  static constexpr Input residual{5};
  static constexpr Input factor{6};
  static constexpr Input post_norm{7};
  static constexpr Input post_bias{8};
  static constexpr Input post_scale{9};
  static constexpr Attribute<float> epsilon{"epsilon", float(0.0)};
  static constexpr Attribute<float> post_epsilon{"post_epsilon", float(0.0)};
  static constexpr Attribute<int64_t> centered{"centered", int64_t(0)};
  static constexpr Attribute<int64_t> gate{"gate", int64_t(0)};
  static constexpr Attribute<int64_t> activation{"activation", int64_t(0)};
  static constexpr Attribute<float> scale{"scale", float(1.0)};
  static constexpr Attribute<int64_t> coarse{"coarse", int64_t(0)};
  static constexpr Attribute<int64_t> factor_offset{"factor_offset", int64_t(0)};
  static constexpr Attribute<int64_t> outputs{"outputs", {}};
  static std::vector<Signature> signatures() {
    return {
      {"Linear", {Type::Float, Type::Any, Type::Half, Type::Float, Type::Float, Type::Float, Type::Float, Type::Float, Type::Float, Type::Float}, 2, {Type::Float},
       {centered, gate, activation, coarse, factor_offset, outputs}, {epsilon, post_epsilon, scale}},
    };
  }
};

struct ModalScan {
  static constexpr Input x{0};
  static constexpr Input state{1};
  static constexpr Input slots{2};
  static constexpr Input positions{3};
  static constexpr Input system{4};
  static std::vector<Signature> signatures() {
    return {
      {"ModalScan", {Type::Float, Type::Float, Type::Int64, Type::Int64, Type::Float}, 5, {Type::Float, Type::Float},
       {}, {}},
    };
  }
};

struct ProjectedAttention {
  static constexpr Input q{0};
  static constexpr Input k{1};
  static constexpr Input v{2};
  static constexpr Input key_projection{3};
  static constexpr Input value_projection{4};
  static constexpr Input starts{5};
  static constexpr Attribute<int64_t> head_size{"head_size", {}};
  static std::vector<Signature> signatures() {
    return {
      {"ProjectedAttention", {Type::Float, Type::Float, Type::Float, Type::Float, Type::Float, Type::Int64}, 6, {Type::Float},
       {head_size}, {}},
    };
  }
};

struct RmsNorm {
  static constexpr Input x{0};
  static constexpr Input weight{1};
  static constexpr Input residual{2};
  static constexpr Attribute<float> epsilon{"epsilon", {}};
  static std::vector<Signature> signatures() {
    return {
      {"RmsNorm", {Type::Float, Type::Float, Type::Float}, 2, {Type::Float},
       {}, {epsilon}},
    };
  }
};

struct Rotary {
  static constexpr Input x{0};
  static constexpr Input cos{1};
  static constexpr Input sin{2};
  static constexpr Attribute<int64_t> head_size{"head_size", {}};
  static std::vector<Signature> signatures() {
    return {
      {"Rotary", {Type::Float, Type::Float, Type::Float}, 3, {Type::Float},
       {head_size}, {}},
    };
  }
};

struct Router {
  static constexpr Input x{0};
  static constexpr Input weight{1};
  static constexpr Input norm{2};
  static constexpr Attribute<int64_t> top{"top", {}};
  static constexpr Attribute<int64_t> renormalize{"renormalize", {}};
  static constexpr Attribute<float> scale{"scale", float(1.0)};
  static constexpr Attribute<float> epsilon{"epsilon", float(0.0)};
  static std::vector<Signature> signatures() {
    return {
      {"Router", {Type::Float, Type::Float, Type::Float}, 2, {Type::Int64, Type::Float},
       {top, renormalize}, {scale, epsilon}},
    };
  }
};

struct RunningMax {
  static constexpr Input x{0};
  static constexpr Input state{1};
  static constexpr Input slots{2};
  static constexpr Input positions{3};
  static std::vector<Signature> signatures() {
    return {
      {"RunningMax", {Type::Float, Type::Float, Type::Int64, Type::Int64}, 4, {Type::Float, Type::Float},
       {}, {}},
    };
  }
};

struct SelectiveScan {
  static constexpr Input x{0};
  static constexpr Input state{1};
  static constexpr Input slots{2};
  static constexpr Input positions{3};
  static constexpr Input a{4};
  static constexpr Input b{5};
  static constexpr Input c{6};
  static constexpr Input steps{7};
  static constexpr Input step_bias{8};
  static constexpr Input skip{9};
  static constexpr Input gate{10};
  static constexpr Input weight{11};
  static constexpr Input scales{12};
  static constexpr Attribute<float> low{"low", {}};
  static constexpr Attribute<float> high{"high", {}};
  static constexpr Attribute<int64_t> rank{"rank", int64_t(0)};
  static constexpr Attribute<int64_t> x_offset{"x_offset", int64_t(0)};
  static constexpr Attribute<int64_t> b_offset{"b_offset", int64_t(0)};
  static constexpr Attribute<int64_t> c_offset{"c_offset", int64_t(0)};
  static constexpr Attribute<int64_t> steps_offset{"steps_offset", int64_t(0)};
  static constexpr Attribute<int64_t> gate_offset{"gate_offset", int64_t(0)};
  static constexpr Attribute<int64_t> groups{"groups", {}};
  static std::vector<Signature> signatures() {
    return {
      {"SelectiveScan", {Type::Float, Type::Float, Type::Int64, Type::Int64, Type::Float, Type::Float, Type::Float, Type::Float, Type::Float, Type::Float, Type::Float, Type::Any, Type::Half}, 7, {Type::Float, Type::Float},
       {rank, x_offset, b_offset, c_offset, steps_offset, gate_offset, groups}, {low, high}},
    };
  }
};

struct Sinkhorn {
  static constexpr Input x{0};
  static constexpr Attribute<int64_t> rounds{"rounds", {}};
  static constexpr Attribute<float> epsilon{"epsilon", {}};
  static std::vector<Signature> signatures() {
    return {
      {"Sinkhorn", {Type::Float}, 1, {Type::Float},
       {rounds}, {epsilon}},
    };
  }
};

struct SparseAttention {
  static constexpr Input q{0};
  static constexpr Input keys{1};
  static constexpr Input values{2};
  static constexpr Input slots{3};
  static constexpr Input run_starts{4};
  static constexpr Input run_lengths{5};
  static constexpr Input attention_bias{6};
  static constexpr Attribute<float> scale{"scale", {}};
  static std::vector<Signature> signatures() {
    return {
      {"SparseAttention", {Type::Float, Type::Any, Type::Any, Type::Int64, Type::Int64, Type::Int64, Type::Float}, 6, {Type::Float, Type::Float},
       {}, {scale}},
    };
  }
};

struct Store {
  static constexpr Input x{0};
  static constexpr Input cache{1};
  static constexpr Input slots{2};
  static constexpr Input positions{3};
  static constexpr Attribute<int64_t> stride{"stride", {}};
  static std::vector<Signature> signatures() {
    return {
      {"Store", {Type::Float, Type::Any, Type::Int64, Type::Int64}, 4, {Type::Any},
       {stride}, {}},
    };
  }
};

struct StoreKv {
  static constexpr Input k{0};
  static constexpr Input v{1};
  static constexpr Input keys{2};
  static constexpr Input values{3};
  static constexpr Input slots{4};
  static constexpr Input positions{5};
  static constexpr Input cos{6};
  static constexpr Input sin{7};
  static constexpr Input k_norm{8};
  static constexpr Input v_norm{9};
  static constexpr Attribute<float> epsilon{"epsilon", float(0.0)};
  static constexpr Attribute<int64_t> key_offset{"key_offset", int64_t(0)};
  static constexpr Attribute<int64_t> value_offset{"value_offset", int64_t(0)};
  static std::vector<Signature> signatures() {
    return {
      {"StoreKv", {Type::Float, Type::Float, Type::Float, Type::Float, Type::Int64, Type::Int64, Type::Float, Type::Float, Type::Float, Type::Float}, 6, {Type::Float, Type::Float},
       {key_offset, value_offset}, {epsilon}},
      {"StoreKvHalf", {Type::Float, Type::Float, Type::Half, Type::Half, Type::Int64, Type::Int64, Type::Float, Type::Float, Type::Float, Type::Float}, 6, {Type::Half, Type::Half},
       {key_offset, value_offset}, {epsilon}},
      {"StoreKvInt8", {Type::Float, Type::Float, Type::Int8, Type::Int8, Type::Int64, Type::Int64, Type::Float, Type::Float, Type::Float, Type::Float}, 6, {Type::Int8, Type::Int8},
       {key_offset, value_offset}, {epsilon}},
    };
  }
};

struct Tap {
  static constexpr Input x{0};
  static constexpr Attribute<int64_t> index{"index", {}};
  static std::vector<Signature> signatures() {
    return {
      {"Tap", {Type::Float}, 1, {Type::Float},
       {index}, {}},
    };
  }
};

struct TopCells {
  static constexpr Input q{0};
  static constexpr Input weights{1};
  static constexpr Input keys{2};
  static constexpr Input slots{3};
  static constexpr Input counts{4};
  static constexpr Attribute<int64_t> top{"top", {}};
  static std::vector<Signature> signatures() {
    return {
      {"TopCells", {Type::Float, Type::Float, Type::Any, Type::Int64, Type::Int64}, 5, {Type::Int64},
       {top}, {}},
    };
  }
};

}  // namespace edgellm::schema
