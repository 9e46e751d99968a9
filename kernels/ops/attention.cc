// Causal attention over a cache, which it only reads, and full attention over rows of a matrix.
#include "ops/attending.h"
#include "ops/operands.h"
#include "ops/ops.h"

namespace edgellm {
namespace {

struct Attention : Kernel {
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t heads, query_offset, window;
  bool quantized;
  float scale, epsilon;

  explicit Attention(const Attributes& attributes)
      : heads(attributes.size("heads")),
        query_offset(attributes.size("query_offset")),
        window(attributes.size("window")),
        quantized(attributes.size_or_zero("quantized")),
        scale(attributes.real("scale")),
        epsilon(attributes.real_or("epsilon", 0)) {}

  void run(const Context& context) const override {
    const Tensor keys = context.input(1), values = context.input(2);
    const Cache cache(keys, values);
    const Tokens tokens(context.input(3), context.input(4), context.input(5), context.input(6),
                        cache);
    require(heads > 0 && heads % cache.heads == 0, "heads must be a multiple of the KV heads");
    for (int64_t token = 0; token < tokens.count; ++token) {
      require(std::min(tokens.position[token] + 1, window ? window : INT64_MAX) <= cache.capacity,
              "a token sees more than the cache holds");
    }
    const int64_t size = cache.head_size, width = heads * size, group = heads / cache.heads;
    const cpu::Rows q = checked_columns(context.input(0), tokens.count, query_offset, width);
    const Queries queries{tokens.count, heads,       cache.heads,    size,
                          window,       tokens.slot, tokens.position};
    const cpu::Relative relative =
        checked_relative(context.input(7), context.input(8), {}, queries, tokens.position);
    const cpu::Norm norm = checked_norm(context.input(9), size, epsilon);

    auto head_of = [&](int64_t slot, int64_t kv_head) -> cpu::HeadGroup {
      const int64_t offset = cache.byte_offset(slot, kv_head, 0);
      return {{q.data + kv_head * group * size, q.stride},
              tokens.rotation,
              tokens.position,
              keys.as<char>() + offset,
              values.as<char>() + offset,
              cache.type,
              cache.capacity,
              size,
              group,
              window,
              scale,
              cache.cell_size,
              part_of(relative, kv_head * group, 0),
              norm,
              quantized};
    };
    attend_all(context, kernels, queries, std::ref(head_of),
               static_cast<float*>(context.output(0, {tokens.count, width})));
  }
};

// Each token attends to `spans` rows of k and v from row `starts`.
struct FullAttention : Kernel {
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t heads, size, query_offset, key_offset, value_offset;
  float scale;

  explicit FullAttention(const Attributes& attributes)
      : heads(attributes.size("heads")),
        size(attributes.size("head_size")),
        query_offset(attributes.size("query_offset")),
        key_offset(attributes.size("key_offset")),
        value_offset(attributes.size("value_offset")),
        scale(attributes.real("scale")) {
    require(heads > 0 && size > 0, "there must be heads");
  }

  void run(const Context& context) const override {
    const Tensor starts = context.input(3), spans = context.input(4), buckets = context.input(5);
    const int64_t tokens = starts.shape[0], rows = context.input(1).shape[0], width = heads * size;
    require(starts.rank == 1 && spans.has_shape({tokens}), "each token needs a start and a span");
    require(rows <= INT32_MAX && (!buckets || rows == tokens), "there are too many or few keys");
    const cpu::Rows q = checked_columns(context.input(0), tokens, query_offset, width);
    const cpu::Rows k = checked_columns(context.input(1), rows, key_offset, width);
    const cpu::Rows v = checked_columns(context.input(2), rows, value_offset, width);
    require(k.stride == v.stride, "k and v must be equally wide");

    const int64_t *start = starts.as<int64_t>(), *span = spans.as<int64_t>();
    int64_t *last = scratch<FullAttention, int64_t>(2 * tokens), *places = last + tokens;
    for (int64_t token = 0; token < tokens; ++token) {
      require(start[token] >= 0 && span[token] > 0 && span[token] <= rows - start[token],
              "a token sees rows that are not there");
      last[token] = span[token] - 1;
      places[token] = token - start[token];
    }
    const Queries queries{tokens, heads, heads, size, 0, start, last};
    const cpu::Relative relative =
        checked_relative(buckets, context.input(6), context.input(7), queries, places);

    auto head_of = [&](int64_t first, int64_t head) -> cpu::HeadGroup {
      return {{q.data + head * size, q.stride},
              {},
              last,
              k.data + first * k.stride + head * size,
              v.data + first * v.stride + head * size,
              cpu::CellType::Fp32,
              rows,
              size,
              1,
              0,
              scale,
              k.stride,
              part_of(relative, head, first)};
    };
    attend_all(context, kernels, queries, std::ref(head_of),
               static_cast<float*>(context.output(0, {tokens, width})));
  }
};

}  // namespace

const OpDefinition kAttention{"Attention",
                              {Type::Float, Type::Any, Type::Any, Type::Int64, Type::Int64,
                               Type::Float, Type::Float, Type::Float, Type::Float, Type::Float},
                              5,
                              {Type::Float},
                              create_kernel<Attention>};

const OpDefinition kFullAttention{"FullAttention",
                                  {Type::Float, Type::Float, Type::Float, Type::Int64, Type::Int64,
                                   Type::Float, Type::Float, Type::Float},
                                  5,
                                  {Type::Float},
                                  create_kernel<FullAttention>};

}  // namespace edgellm
