// The loops, which every instruction set shares, and the table of them.
#include "cpu/floats.inc"
#include "cpu/integer_matmul.inc"
#include "cpu/float_matmul.inc"
#include "cpu/linear.inc"
#include "cpu/cells.inc"
#include "cpu/word_pairs.inc"
#include "cpu/partials.inc"
#include "cpu/attention.inc"
#include "cpu/recurrent.inc"

constexpr Kernels kTable{convert<Half, float>,
                         write_cell,
                         normalize,
                         prepare_head,
                         activate_all,
                         apply,
                         add_scaled,
                         quantize_activations,
                         multiply,
                         matmul,
                         multiply_at_peak,
                         start_partials,
                         attend,
                         finish_partials,
                         convolve,
                         selective_scan,
                         modal_scan};
