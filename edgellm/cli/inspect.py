"""`inspect`."""

from typing import TYPE_CHECKING

import click

from edgellm import api
from edgellm.bundle.state import KvPrecision
from edgellm.cli.options import choice_option, json_option, print_json, print_table

if TYPE_CHECKING:
    from edgellm.analysis.inspect import Layer

_COLUMNS = {
    "index": "Layer",
    "kind": "Kind",
    "heads": "Heads",
    "kv_heads": "KV heads",
    "head_size": "Head size",
    "window": "Window",
    "kv_donor": "KV donor",
}
_COLUMNS_IF_USED = {"state_size": "State size", "experts": "Experts", "active_experts": "Active"}


@click.command()
@click.argument("model")
@click.option("--context", type=click.IntRange(1), help="Tokens.  [default: the model's most]")
@choice_option(
    "--kv-cache",
    KvPrecision,
    "How keys and values are stored.  [default: a bundle's own, or else fp16]",
)
@json_option
def inspect(model: str, context: int | None, kv_cache: KvPrecision | None, as_json: bool) -> None:
    """Show the layers, sizes and costs of MODEL, fetching no weights.

    MODEL is a hub id, a checkpoint folder, a config.json or a bundle.
    """
    result = api.inspect(model, context, kv_cache)
    if as_json:
        return print_json(result)
    _print_layers(result.layers)
    click.echo()
    parameters = result.parameters
    operations = result.operations_per_token
    state = result.state_bytes
    print_table(
        {
            "Model": f"{result.model_type}, at {result.context:,} of {result.max_context:,} tokens",
            "Total parameters": f"{parameters.total:,} in the text model",
            "Effective": f"{parameters.effective:,} without tables that stay on disk",
            "Active": f"{parameters.active:,} read for each token",
            "Decode": f"{operations.decode:,} operations a token",
            "Prefill": f"{operations.prefill:,} operations a token",
            "State in bf16": _bytes(state.bf16),
            "  sharing saves": _bytes(state.saved_by_sharing),
            "  windows save": _bytes(state.saved_by_windows),
            "State as stored": f"{_bytes(state.stored)} in {state.stored_as}",
        }
    )


def _print_layers(layers: list["Layer"]) -> None:
    used = {k: title for k, title in _COLUMNS_IF_USED.items() if any(getattr(x, k) for x in layers)}
    columns = _COLUMNS | used
    widths = {key: f">{len(title)}" for key, title in columns.items()} | {"kind": "<17"}
    for row in (columns, *map(vars, layers)):
        cells = (format("-" if row[key] is None else row[key], widths[key]) for key in columns)
        click.echo("  ".join(cells))


def _bytes(count: int) -> str:
    return f"{count:,} bytes ({count / 1e6:,.1f} MB)"
