"""Reading the residual stream between the layers of a bundle."""

from collections.abc import Collection
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor

from edgellm.bundle.folder import Bundle
from edgellm.bundle.graphs import STEP, is_residual_name
from edgellm.bundle.manifest import ENCODER, GRAPH, Provider
from edgellm.runtime.cache.state import Source
from edgellm.runtime.engine import Engine, Taps
from edgellm.runtime.sequence import Sequence

Values = dict[str, Tensor]  # by their names in the graph


def tapped_graph(path: Path) -> tuple[bytes, list[str]]:
    """The graph with the residual stream among its outputs, and the names of those outputs."""
    model = onnx.load(path, load_external_data=False)
    names = [name for node in model.graph.node for name in node.output if is_residual_name(name)]
    model.graph.output.extend(
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names
    )
    return model.SerializeToString(), names


class TappedEngine(Engine):
    """An engine whose graphs also return the residual stream. `taps` names the decoder's."""

    def __init__(
        self, bundle: Bundle, provider: Provider, threads: int, *, copy_weights: bool = True
    ) -> None:
        manifest = bundle.manifest
        graphs = {}
        self.taps: list[str] = []
        if manifest.compiled:  # its entry points return the stream already
            step = manifest.compiled.entry_points.get(STEP)
            self.taps = list(filter(is_residual_name, step.outputs if step else ()))
        else:
            if ENCODER in manifest.files:
                graphs[ENCODER], _ = tapped_graph(bundle.folder / ENCODER)
            graphs[GRAPH], self.taps = tapped_graph(bundle.folder / GRAPH)
        super().__init__(bundle, provider, threads, copy_weights=copy_weights, graphs=graphs)

    def trace(
        self, ids: list[int], chunk_ends: Collection[int], source: Source | None = None
    ) -> Values:
        """The residual stream and the logits of a new sequence, fed in chunks."""
        taps: Taps = {name: [] for name in self.taps}
        sequence = Sequence(self, source, taps)
        chunks = (ids[start:end] for start, end in pairwise([0, *chunk_ends]))
        logits = [sequence.feed(chunk, all_logits=True) for chunk in chunks]
        outputs = taps | {"logits": logits}
        return {name: torch.from_numpy(np.concatenate(parts)) for name, parts in outputs.items()}
