// The loops, which every instruction set shares, and the table of them.
#include "cpu/common/floats.inc"
#include "cpu/common/integer_matmul.inc"
#include "cpu/common/float_matmul.inc"
#include "cpu/common/linear.inc"
#include "cpu/common/cache_entries.inc"
#include "cpu/common/word_pairs.inc"
#include "cpu/common/partials.inc"
#include "cpu/common/attention.inc"
#include "cpu/common/recurrent.inc"

constexpr Kernels kTable{convert<Half, float>,
                         write_entry,
                         normalize,
                         prepare_head,
                         activate_all,
                         apply,
                         add_scaled,
                         quantize_activations,
                         multiply,
                         batch_matmul,
                         multiply_at_peak,
                         start_partials,
                         attend,
                         finish_partials,
                         convolve,
                         selective_scan,
                         modal_scan};
