"""llama.cpp's converter and quantizer. This runs in the peers' environment."""

import ctypes
import importlib
import runpy
import sys
from pathlib import Path


def convert(converter: str, checkpoint: str, output: str, vocabulary: str) -> None:
    vendor = Path(converter).parent
    sys.path[:0] = [str(vendor), str(vendor / "gguf-py")]
    if vocabulary == "none":
        # The converter refuses a made-up tokenizer, and llama.cpp can run on ids alone.
        def no_vocabulary(model: object) -> None:
            writer, settings = vars(model)["gguf_writer"], vars(model)["hparams"]
            writer.add_tokenizer_model("none")
            writer.add_vocab_size(settings["vocab_size"])

        importlib.import_module("conversion.gemma").Gemma4Model.set_vocab = no_vocabulary
        importlib.import_module("conversion.mamba").MambaModel.set_vocab = no_vocabulary
    sys.argv = [converter, checkpoint, "--outtype=auto", "--outfile", output]
    runpy.run_path(converter, run_name="__main__")


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("type", ctypes.c_int))


def quantize(source: str, output: str, kind: str, bits: str) -> None:
    """With `bits` "ours", the head is in Q8_0, and the per-layer table like the layers."""
    import llama_cpp

    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if bits == "ours":
        parameters.output_tensor_type = parameters.token_embedding_type = llama_cpp.GGML_TYPE_Q8_0
        table = _Override(b"per_layer_token_embd", getattr(llama_cpp, f"GGML_TYPE_{kind}"))
        overrides = (_Override * 2)(table)
        parameters.tt_overrides = ctypes.cast(overrides, type(parameters.tt_overrides))
    sys.exit(llama_cpp.llama_model_quantize(source.encode(), output.encode(), parameters))


if __name__ == "__main__":
    (convert if sys.argv[1] == "convert" else quantize)(*sys.argv[2:])
