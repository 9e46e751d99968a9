// Causal attention over a cache, which it only reads, and full attention over rows of a matrix.
#include "cpu/attention_tasks.h"
#include "cpu/ops.h"

namespace edgellm {
namespace {

struct Attention : Kernel {
  using Op = schema::Attention;
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t heads, query_offset, window;
  bool quantized;
  float scale, epsilon;

  explicit Attention(const Attributes& attributes)
      : heads(attributes[Op::heads]),
        query_offset(attributes[Op::query_offset]),
        window(attributes[Op::window]),
        quantized(attributes[Op::quantized]),
        scale(attributes[Op::scale]),
        epsilon(attributes[Op::epsilon]) {}

  void run(const Context& context) const override {
    const Tensor keys = context.input(Op::keys), values = context.input(Op::values);
    const Cache cache(keys, values);
    const Tokens tokens(context.input(Op::slots), context.input(Op::positions),
                        context.input(Op::cos), context.input(Op::sin), cache);
    require(heads > 0 && heads % cache.heads == 0, "heads must be a multiple of the KV heads");
    for (int64_t token = 0; token < tokens.count; ++token) {
      require(std::min(tokens.position[token] + 1, window ? window : INT64_MAX) <= cache.capacity,
              "a token sees more than the cache holds");
    }
    const int64_t size = cache.head_size, width = heads * size, group = heads / cache.heads;
    const Rows q = checked_columns(context.input(Op::q), tokens.count, query_offset, width);
    const Queries queries{tokens.count, heads,       cache.heads,    size,
                          window,       tokens.slot, tokens.position};
    const cpu::RelativeBias relative = checked_bias(
        context.input(Op::buckets), context.input(Op::query_bias), {}, queries, tokens.position);
    const Norm norm = checked_norm(context.input(Op::q_norm), size, epsilon);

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
              cache.entry_size,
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
  using Op = schema::FullAttention;
  const cpu::Kernels& kernels = cpu::select_kernels();
  int64_t heads, size, query_offset, key_offset, value_offset;
  float scale;

  explicit FullAttention(const Attributes& attributes)
      : heads(attributes[Op::heads]),
        size(attributes[Op::head_size]),
        query_offset(attributes[Op::query_offset]),
        key_offset(attributes[Op::key_offset]),
        value_offset(attributes[Op::value_offset]),
        scale(attributes[Op::scale]) {
    require(heads > 0 && size > 0, "there must be heads");
  }

  void run(const Context& context) const override {
    const Tensor starts = context.input(Op::starts), spans = context.input(Op::spans),
                 buckets = context.input(Op::buckets);
    const int64_t tokens = starts.shape[0], rows = context.input(Op::k).shape[0],
                  width = heads * size;
    require(starts.rank == 1 && spans.has_shape({tokens}), "each token needs a start and a span");
    require(rows <= INT32_MAX && (!buckets || rows == tokens), "there are too many or few keys");
    const Rows q = checked_columns(context.input(Op::q), tokens, query_offset, width);
    const Rows k = checked_columns(context.input(Op::k), rows, key_offset, width);
    const Rows v = checked_columns(context.input(Op::v), rows, value_offset, width);
    require(k.stride == v.stride, "k and v must be equally wide");

    const int64_t *start = starts.as<int64_t>(), *span = spans.as<int64_t>();
    int64_t *last = scratch<FullAttention, int64_t>(2 * tokens), *query_positions = last + tokens;
    for (int64_t token = 0; token < tokens; ++token) {
      require(start[token] >= 0 && span[token] > 0 && span[token] <= rows - start[token],
              "a token sees rows that are not there");
      last[token] = span[token] - 1;
      query_positions[token] = token - start[token];
    }
    const Queries queries{tokens, heads, heads, size, 0, start, last};
    const cpu::RelativeBias relative =
        checked_bias(buckets, context.input(Op::query_bias), context.input(Op::key_bias), queries,
                     query_positions);

    auto head_of = [&](int64_t first, int64_t head) -> cpu::HeadGroup {
      return {{q.data + head * size, q.stride},
              {},
              last,
              k.data + first * k.stride + head * size,
              v.data + first * v.stride + head * size,
              EntryType::Fp32,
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

const OpDefinition kAttention = define<Attention>();
const OpDefinition kFullAttention = define<FullAttention>();

}  // namespace edgellm
