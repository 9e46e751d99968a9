// Everything that does not depend on the instruction set, and the table of it.
#include "cpu/linear.inc"
#include "cpu/cells.inc"
#include "cpu/attention.inc"
#include "cpu/recurrent.inc"

constexpr Kernels kTable{
    convert<Half, float>, write_cell,        rms_norm, rotate,           activate_all,
    add_scaled,           round_activations, multiply, multiply_streams, kQueries,
    attend_block,         attend_span,       convolve, selective_scan,   modal_scan};
