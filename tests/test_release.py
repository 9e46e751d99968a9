"""What is released installs into a fresh environment outside the checkout, and does its job."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import edgellm
from tests.support import ROOT, needs

pytestmark = pytest.mark.large
PROMPT = ("a b", "--max-tokens=8", "--json")
CREATE = ("create", "--yes", "--channel=conda-forge", "--prefix")
# The pinned Torch, since the newest may bring gigabytes of CUDA.
PINNED = ("--constraint", ROOT / "requirements-dev.txt")


def run(*command, folder):
    clean = {k: v for k, v in os.environ.items() if k not in {"PYTHONPATH", "VIRTUAL_ENV"}}
    done = subprocess.run(
        [*map(str, command)], cwd=folder, env=clean, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="session")
def built(once):
    """The wheel is built from the sdist, so neither can lean on the checkout."""

    def build(folder):
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, folder=ROOT)

    folder = once("dist", build)
    files = {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}
    # Older versions of pip refuse a URL without a host.
    git = ROOT.as_uri().replace("file://", "git+file://localhost")
    return {kind: path.as_uri() for kind, path in files.items()} | {"git": git}


def installed(python, requirement, folder, *options):
    run(python, "-m", "venv", "env", folder=folder)
    run("env/bin/pip", "install", "--quiet", *options, requirement, folder=folder)
    return folder / "env/bin/edgellm"


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_each_form_runs_the_main_job(kind, built, checkpoint, tmp_path):
    requirement = f"edgellm[cpu,export] @ {built[kind]}"
    command = installed(sys.executable, requirement, tmp_path, "--no-compile", *PINNED)
    run(command, "export", checkpoint("llama-gqa-tied"), "-o", "floats", folder=tmp_path)
    run(command, "quantize", "floats", "-o", "small", folder=tmp_path)
    assert json.loads(run(command, "run", "small", *PROMPT, folder=tmp_path))["text"]
    assert (
        0 < json.loads(run(command, "drift", "small", "--json", folder=tmp_path))["mean_kl"] < 0.1
    )
    assert json.loads(run(command, "bench", "small", "--json", folder=tmp_path))["native_kernels"]
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13"])
def test_the_runtime_alone_is_small_and_works_on_each_python(version, built, bundle, tmp_path):
    needs(shutil.which("micromamba"), "micromamba, for other versions of Python")
    run("micromamba", *CREATE, tmp_path / "python", f"python={version}", folder=tmp_path)
    command = installed(
        tmp_path / "python/bin/python", f"edgellm[cpu] @ {built['wheel']}", tmp_path
    )
    size = sum(path.stat().st_size for path in tmp_path.glob("env/lib/**/*") if path.is_file())
    print(f"Python {version}: {size / 1e6:.0f} MB")
    assert size < 300e6
    expected = "".join(edgellm.load(bundle()).generate("a b", max_tokens=8, regex="[a-c]+"))
    reply = run(command, "run", bundle(), "--raw", "--regex=[a-c]+", *PROMPT, folder=tmp_path)
    assert json.loads(reply)["text"] == expected
    run(command, "doctor", folder=tmp_path)
    run("env/bin/pip", "install", "--quiet", f"edgellm[serve] @ {built['wheel']}", folder=tmp_path)
    run("env/bin/python", "-c", "import edgellm.server.app", folder=tmp_path)
    shutil.rmtree(tmp_path)


def test_jetpacks_old_stack_is_not_upgraded(built, bundle, tmp_path):
    needs(shutil.which("micromamba"), "micromamba, for Python 3.10")
    run("micromamba", *CREATE, tmp_path / "python", "python=3.10", folder=tmp_path)
    old = ("numpy==1.26.4", "onnxruntime==1.23.2")
    command = installed(tmp_path / "python/bin/python", old[0], tmp_path, old[1])
    run("env/bin/pip", "install", "--quiet", f"edgellm @ {built['wheel']}", folder=tmp_path)
    assert set(old) <= set(run("env/bin/pip", "freeze", folder=tmp_path).split())
    assert json.loads(run(command, "run", bundle(precision="int4"), *PROMPT, folder=tmp_path))[
        "text"
    ]
    shutil.rmtree(tmp_path)
