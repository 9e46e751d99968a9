"""The self-check's comparison, on as many tokens as a test wants.

Torch runs each layer on the bundle's own input to it. So noise does not add up, and a token whose
router tips to another expert is still held to a tight limit in every other layer.
"""

from functools import partial
from itertools import accumulate

from edgellm.exporters.self_check.verdict import judge
from edgellm.exporters.taps import TappedEngine
from edgellm.models.reference.runner import Reference
from edgellm.quant.activations import activation_hook
from edgellm.quant.sources import read_bundle


def assert_every_layer_matches(bundle, provider, ids, chunks):
    engine = TappedEngine(bundle, provider, threads=1)
    full_steps = range(0, len(ids), bundle.manifest.step_tokens)[1:]
    exported = engine.trace(ids, sorted({*accumulate(chunks), *full_steps}))
    stored = read_bundle(bundle)
    exact = Reference(stored.model, stored.weights)
    quantized = Reference(stored.model, stored.weights, bundle.manifest.kv_dtype)
    hook = activation_hook(bundle.manifest, engine.kernels)
    if hook and provider != "cpu":
        hook = partial(_amplified, hook)
    check = judge(
        stored.model,
        exported,
        partial(exact.logits, ids, chunks=chunks),
        partial(quantized.logits, ids, chunks=chunks, hook=hook),
    )
    assert check.passed, f"{bundle.folder.name}: {check}"


def _amplified(hook, name, x):
    """The hook rounds only a matmul's inputs. A GPU rounds its outputs and attention too."""
    return x + 5 * (hook(name, x) - x)
