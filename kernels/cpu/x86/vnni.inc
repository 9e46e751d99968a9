// Integer matmuls for the sets with VNNI, each of which defines EDGELLM_VNNI.

template <int Bits, class Block>
struct Dot : UnsignedDot<Bits, Block> {
  static constexpr float kLimit = Dot::kWords ? 32767 : 127;

  // In assembly, since GCC copies the sums to another register around each intrinsic.
  static Ints add(Ints sums, Ints w, Ints x, int) {
#ifdef EDGELLM_EMULATED
    if (Dot::kWords) return emulated::add_products<int16_t, int16_t>(sums, w, x);
    return emulated::add_products<uint8_t, int8_t>(sums, w, x);
#else
    if (Dot::kWords) EDGELLM_VNNI("vpdpwssd", sums, w, x);
    if (!Dot::kWords) EDGELLM_VNNI("vpdpbusd", sums, w, x);
    return sums;
#endif
  }
};
