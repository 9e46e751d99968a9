"""The table that each fallback adds itself to."""

from edgellm.ops.lowerings import Lowerings

FALLBACKS = Lowerings("ONNX Runtime", way_out="Every op needs a fallback.")
