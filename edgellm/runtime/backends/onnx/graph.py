"""One of a bundle's graphs in ONNX Runtime."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from edgellm.bundle.folder import Bundle
from edgellm.bundle.manifest import ENCODER, Provider
from edgellm.runtime.backends.inputs import StepInputs
from edgellm.runtime.backends.libraries import kernel_library
from edgellm.runtime.backends.onnx.session import WEIGHTS_FOLDER, session_options
from edgellm.runtime.backends.providers import EXECUTION_PROVIDERS


@dataclass(frozen=True)
class Settings:
    provider: Provider
    threads: int
    copy_weights: bool  # whether ONNX Runtime may repack weights for its operators
    graphs: Mapping[str, bytes]  # which stand in for the bundle's files of those names
    shares_cores: bool  # with another engine, in turns


class Graph:
    def __init__(self, bundle: Bundle, name: str, settings: Settings) -> None:
        manifest = bundle.manifest
        provider = EXECUTION_PROVIDERS[settings.provider]
        library = kernel_library(settings.provider) if manifest.ops else None
        content = settings.graphs.get(name)
        # The fallbacks loop, which a CUDA graph cannot.
        capture = provider.captures_graphs and bool(library or not manifest.ops)
        capture &= manifest.task == "text-generation" and not content

        def open_session() -> Any:
            options = session_options(manifest.ops, library, settings.threads)
            if not settings.copy_weights:
                options.add_session_config_entry("session.disable_prepacking", "1")
            if content:
                options.add_session_config_entry(WEIGHTS_FOLDER, str(bundle.folder.resolve()))
            if settings.shares_cores or name == ENCODER:  # threads would spin while another runs
                options.add_session_config_entry("session.force_spinning_stop", "1")
            skipped = [] if settings.copy_weights else ["ConstantFolding"]
            if capture:  # an uneven Split copies from the host, which a CUDA graph cannot
                skipped.append("GatherSliceToSplitFusion")
            graph = content or str(bundle.folder / name)
            return provider.open_session(graph, options, capture, disabled_optimizers=skipped)

        try:
            try:
                self.session = open_session()
            except Exception as error:
                if not capture or "graph capture" not in str(error).lower():
                    raise
                capture = False  # a node is on the CPU
                self.session = open_session()
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise provider.failure(f"load {bundle.folder}", error) from error
        self.cuda_graphs = capture
        names = {value.name for value in self.session.get_inputs()}
        self.inputs = StepInputs(bundle, names, manifest.graphs.get(name, {}))
