"""`plan`, and refusing to load what cannot fit."""

import json

import pytest
from click.testing import CliRunner

import edgellm
from edgellm import EdgellmError
from edgellm.cli import main
from edgellm.devices import host

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    return tmp_path / "config.json"


def test_the_best_precision_and_the_longest_context_are_the_ones_that_fit(config):
    plan = edgellm.plan(config, "jetson-orin-nx-16gb", 8192)
    assert plan.best == "int8" and [o.fits for o in plan.options] == [False, False, True, True]
    int8 = plan.options[2]
    assert int8.state == 32 * 2 * 8 * 128 * 2 * 8192
    # The table stays on disk, and the other 7.5 billion weights take 8.5 bits each.
    assert int8.weights == pytest.approx(7.505e9 * 8.5 / 8, rel=1e-3)
    assert int8.decode_ceiling == pytest.approx(102e9 / (int8.weights + int8.state))
    for context, fits in ((int8.longest_context, True), (int8.longest_context + 1, False)):
        option = edgellm.plan(config, "jetson-orin-nx-16gb", context).options[2]
        assert option.fits == fits == (option.total <= plan.memory)


def test_the_command_labels_its_estimate_and_fails_when_nothing_fits(config):
    def run(*arguments):
        return CliRunner().invoke(main, ["plan", str(config), *arguments])

    fitting = run("--device=rtx-4060-laptop")
    assert fitting.exit_code == 0 and "is an estimate" in fitting.stdout
    assert "fits is int4" in fitting.stdout
    long = run("--device=rtx-4060-laptop", "--context=131072", "--json")
    assert long.exit_code == 1 and json.loads(long.stdout)["best"] is None
    assert "It fits with --context" in long.stderr
    assert "smaller model" in run("--device=raspberry-pi-5-4gb").stderr


def test_a_bundle_is_planned_with_its_own_weights(bundle):
    folder = bundle("jamba", "int5")
    (option,) = edgellm.plan(folder, "raspberry-pi-5", 100).options
    assert option.precision == "int4"
    assert option.weights == pytest.approx((folder / "weights.bin").stat().st_size, rel=0.1)


def test_loading_needs_room_only_for_the_weights_that_a_token_reads(bundle, monkeypatch):
    folder = bundle("mixtral", "fp32")
    needed = edgellm.load(folder).manifest.required_bytes
    assert needed < (folder / "weights.bin").stat().st_size / 2
    monkeypatch.setattr(host, "available_memory", lambda: needed - 1)
    with pytest.raises(EdgellmError, match=f"needs {needed:,} bytes.* {needed - 1:,} are free"):
        edgellm.load(folder)
