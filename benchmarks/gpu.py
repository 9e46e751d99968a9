"""`make test-gpu`: each family's drift and speed, on every GPU provider that runs here."""

import contextlib
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np

import edgellm
from benchmarks.peers.contenders import Contender, Models
from benchmarks.random_checkpoints import CONFIGS
from benchmarks.suites.speed import compare_speed
from edgellm.analysis.drift.report import Drift
from edgellm.bundle.manifest import Provider
from edgellm.doctor.checks import examine
from edgellm.exporters.self_check.bundles import check_bundle
from edgellm.quant.sources import read_bundle
from edgellm.runtime.speed import measure_speed

_FULL_SIZE = ["HuggingFaceTB/SmolLM2-360M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
_THREADS = 2


def _tiny_checkpoints(folder: Path) -> Iterator[Path]:
    cases, support = import_module("tests.cases"), import_module("tests.support")
    for name in cases.ONE_OF_EACH_FAMILY:
        case = cases.CASES[name]
        support.random_model(case.model_type, case.config).save_pretrained(folder / name)
        yield folder / name


def _families(provider: Provider) -> None:
    print(f"\n## Tiny INT4 models with random weights, on {provider}\n")
    print("| Family | Error, as a share of the logits' spread | Limit | Prefill | Decode |")
    print("| --- | ---: | ---: | ---: | ---: |")
    with TemporaryDirectory() as folder:
        for source in _tiny_checkpoints(Path(folder)):
            exported = edgellm.export(source, f"{source}-bundle", "int4", "rtn", device=provider)
            model = edgellm.load(exported, provider)
            check = check_bundle(model.bundle, read_bundle(model.bundle), model.engine.provider)
            speed = measure_speed(model, 256, 32, rounds=3)
            print(
                f"| {source.name} | {check.error:.1e} | {check.tolerance:.1e} | "
                f"{speed.prefill_tokens_per_second:,.0f} | {speed.decode_tokens_per_second:,.0f} |",
                flush=True,
            )


def _full_size(source: str, provider: Provider, prompt_tokens: int, rounds: int) -> None:
    print(f"\n## {source}, on {provider}\n")
    models = Models(source, reuse=False)
    ours, peers = models.edgellm("int4", "rtn", device=provider), list[Contender]()
    prompt = np.random.default_rng(0).integers(models.original.model.vocab_size, size=prompt_tokens)
    with contextlib.suppress(SystemExit):  # the peer is not installed, or fails on this provider
        built = models.genai(provider, Path(sys.executable))
        peers = [p for p in built if p.run(prompt=[1] * 8, new_tokens=1, context=32, threads=1)]
    if not peers:
        print("onnxruntime-genai does not run this model here.")
    compare_speed(ours, peers, prompt.tolist(), _THREADS, rounds)
    if not models.random:
        drift = edgellm.measure_drift(ours.path, chunks=2, blame=False, provider=provider)
        assert isinstance(drift, Drift)
        print(f"\nMean KL {drift.mean_kl:.4f}; same top token {drift.same_top_token:.1%}.")


@click.command()
@click.option("--model", "sources", multiple=True, default=[*_FULL_SIZE, *CONFIGS])
@click.option("--prompt-tokens", default=512)
@click.option("--rounds", default=3)
def main(sources: tuple[str, ...], prompt_tokens: int, rounds: int) -> None:
    findings = {finding.subject: finding for finding in examine()}
    print(findings["Machine"].detail)
    gpus: list[Provider] = ["cuda", "webgpu"]
    providers = [name for name in gpus if name in findings and findings[name].status == "ok"]
    if not providers:
        raise SystemExit("No GPU provider runs here. `edgellm doctor` says why.")
    for provider in providers:
        _families(provider)
        for source in sources:
            _full_size(source, provider, prompt_tokens, rounds)


main()
