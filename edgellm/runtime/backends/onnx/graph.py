"""One of a bundle's graphs in ONNX Runtime."""

from pathlib import Path
from typing import Any

from edgellm.bundle.folder import Bundle
from edgellm.bundle.manifest import Provider
from edgellm.runtime.backends.inputs import StepInputs
from edgellm.runtime.backends.onnx.session import (
    WEIGHTS_FOLDER,
    failure,
    open_session,
    session_options,
)


class Graph:
    def __init__(
        self,
        bundle: Bundle,
        graph: str | bytes,
        provider: Provider,
        library: Path | None,
        threads: int,
        copy_weights: bool,
        shares_cores: bool,
        cuda_graphs: bool = False,
    ) -> None:
        """`graph` is the name of its file, or its content."""
        manifest = bundle.manifest

        def session(captured: bool) -> Any:
            options = session_options(manifest.ops, library if manifest.ops else None, threads)
            if not copy_weights:
                options.add_session_config_entry("session.disable_prepacking", "1")
            if isinstance(graph, bytes):
                options.add_session_config_entry(WEIGHTS_FOLDER, str(bundle.folder.resolve()))
            if shares_cores:  # its threads would spin while the other graph runs
                options.add_session_config_entry("session.force_spinning_stop", "1")
            source = graph if isinstance(graph, bytes) else str(bundle.folder / graph)
            skipped = [] if copy_weights else ["ConstantFolding"]
            if captured:  # an uneven Split copies from the host, which a CUDA graph cannot
                skipped.append("GatherSliceToSplitFusion")
            return open_session(source, options, provider, captured, disabled_optimizers=skipped)

        try:
            try:
                self.session, self.cuda_graphs = session(cuda_graphs), cuda_graphs
            except Exception as error:
                if not cuda_graphs or "graph capture" not in str(error).lower():
                    raise
                self.session, self.cuda_graphs = session(False), False  # a node is on the CPU
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise failure(provider, f"load {bundle.folder}", error) from error

        self.inputs = StepInputs(bundle, {value.name for value in self.session.get_inputs()})
