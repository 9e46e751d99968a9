"""What a model declares about its graphs, and what capture makes of that."""

from dataclasses import replace

import pytest
import torch

from edgellm.bundle.folder import open_bundle
from edgellm.bundle.manifest import ENCODER, GRAPH
from edgellm.checkpoints.files import locate
from edgellm.checkpoints.source import read_checkpoint
from edgellm.exporters.capture import capture_graph
from edgellm.models.build import build_model
from edgellm.models.graphs import TOKENS, Input
from edgellm.models.step import empty_state
from edgellm.models.weights import tensors
from tests.cases import CASES, ONE_OF_EACH_FAMILY, ONLY_ON_THE_CPU
from tests.support import assert_matches, random_model

IDS = torch.arange(3, 9)


def definition(name):
    return build_model(CASES[name].config | {"model_type": CASES[name].model_type})


def loaded(folder):
    """The definition, with its weights in memory."""
    source = read_checkpoint(locate(str(folder)))
    model = source.model
    for name, tensor in tensors(model).items():
        path, _, leaf = name.rpartition(".")
        value = source.weights.rows(name, 0, len(tensor)).view(tensor.shape)
        value = (
            torch.nn.Parameter(value, False) if isinstance(tensor, torch.nn.Parameter) else value
        )
        setattr(model.get_submodule(path), leaf, value)
    return model


def prompt(state):
    """The inputs of a decoder's graph, for a new sequence."""
    positions = torch.arange(len(IDS))
    inputs = {"ids": IDS, "slots": positions * 0, "positions": positions, "wanted": positions}
    return inputs | {"lengths": torch.full_like(IDS, len(IDS))} | empty_state(state, 1, 16)


@pytest.mark.parametrize("name", [*ONE_OF_EACH_FAMILY, *ONLY_ON_THE_CPU])
def test_embeddings_stand_in_for_the_lookup(name, checkpoint):
    model = loaded(checkpoint(name))
    state = model.state_specs("float32")
    run = model.graphs(state)[GRAPH].run
    by_ids = run(prompt(state))[0]
    assert torch.equal(run(prompt(state) | {"embeddings": model.lookup(IDS)})[0], by_ids)
    assert not torch.allclose(run(prompt(state) | {"embeddings": model.lookup(IDS + 1)})[0], by_ids)


# Gemma scales its embeddings within the lookup, and Granite after it.
@pytest.mark.parametrize("name", ["gemma3", "granitemoe"])
def test_a_captured_graph_takes_embeddings_as_transformers_does(name, checkpoint):
    model = loaded(checkpoint(name))
    state = model.state_specs("float32")
    width = CASES[name].config["hidden_size"]
    declared = {"embeddings": Input("step", (TOKENS, width))}
    meta = definition(name)
    graph = meta.graphs(state)[GRAPH]
    assert "embeddings" not in graph.inputs
    captured = capture_graph(meta, replace(graph, inputs=graph.inputs | declared))

    embeddings = torch.randn(len(IDS), width, generator=torch.Generator().manual_seed(0))
    inputs = prompt(state) | {"embeddings": embeddings}
    specs = captured.program.graph_signature.input_specs
    weights = [tensors(model)[s.target.removeprefix("model.")] for s in specs if s.target]
    module = captured.program.graph_module
    for node in module.graph.find_nodes(
        op="call_function", target=torch.ops.aten._assert_tensor_metadata.default
    ):
        module.graph.erase_node(node)  # it asks for the meta device
    module.recompile()
    actual = module(*weights, *map(inputs.get, captured.inputs))[0]
    with torch.no_grad():
        reference = random_model(CASES[name].model_type, CASES[name].config)
        assert_matches(actual, reference(inputs_embeds=embeddings[None]).logits[0])


@pytest.mark.parametrize("name", CASES)
def test_state_is_reusable_unless_later_tokens_can_change_it(name):
    changing = {"rope-dynamic", "reformer", "performer", "glam-expert-choice"}
    assert definition(name).reusable_state == (name not in changing)


def test_the_manifest_records_the_kind_of_each_input(bundle):
    graphs = open_bundle(bundle("t5")).manifest.graphs
    assert set(graphs[ENCODER].values()) == {"step"}
    kinds = [graphs[GRAPH][name] for name in ("ids", "keys.0", "source.0")]
    assert kinds == ["step", "state", "source"]
    kinds = open_bundle(bundle("gemma4-e2b", "int4", "cuda")).manifest.graphs[GRAPH]
    assert kinds["embed_tokens_per_layer.weight.rows"] == "table_rows"
    assert kinds["held.8"] == "cache_layout"
