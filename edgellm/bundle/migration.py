"""Giving the manifests of formats 1 to 5 the fields that format 6 added."""

import re

from msgspec import structs

from edgellm.bundle.graphs import STEP_INPUTS, InputKinds, lowering_inputs
from edgellm.bundle.manifest import ENCODER, GRAPH, Manifest

_DYNAMIC_ROPE = re.compile(rb'"(rope_)?type":\s*"dynamic"')


def migrated(manifest: Manifest, config: bytes) -> Manifest:
    """`config` is the bundle's config.json.

    Only an ONNX file knows its inputs, so each graph is given all that it could have.
    """
    if manifest.graphs:
        return manifest
    kinds: InputKinds = dict.fromkeys(STEP_INPUTS, "step")
    kinds |= lowering_inputs(manifest.state, manifest.host_tables)
    kinds |= {spec.name: "state" for spec in manifest.state}
    if manifest.task == "text2text":  # each decoder layer has keys and values
        kinds |= {f"source.{layer}": "source" for layer in range(len(manifest.state) // 2)}
    files = [name for name in (GRAPH, ENCODER) if name in manifest.files]
    return structs.replace(
        manifest,
        graphs=dict.fromkeys(manifest.compiled.entry_points if manifest.compiled else files, kinds),
        reusable_state=not (manifest.whole_feeds or _DYNAMIC_ROPE.search(config)),
    )
