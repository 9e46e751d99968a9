"""What is released installs into a fresh environment outside the checkout, and does its job."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import edgellm
from tests.support import ROOT, needs, needs_gigabytes

pytestmark = pytest.mark.large
EDGELLM = "env/bin/edgellm"
PROMPT = ("a b", "--max-tokens=8", "--json")
# The pinned Torch, since the newest may bring gigabytes of CUDA.
PINNED = ("--constraint", ROOT / "requirements-dev.txt")


def run(*command, folder):
    clean = {k: v for k, v in os.environ.items() if k not in {"PYTHONPATH", "VIRTUAL_ENV"}}
    # `make setup` compiles the CUDA kernels, and nothing here could run them.
    clean["SKBUILD_CMAKE_DEFINE"] = "EDGELLM_CUDA=OFF"
    done = subprocess.run(
        [*map(str, command)], cwd=folder, env=clean, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout


def output_of(*command, folder):
    return json.loads(run(*command, folder=folder))


def install(*arguments, folder):
    run("env/bin/pip", "install", "--quiet", *arguments, folder=folder)


@pytest.fixture(scope="session")
def wheel(once):
    """pip builds it from the sdist, as when it installs that, so neither leans on the checkout."""

    def build(folder):
        python = (sys.executable, "-m")
        run(*python, "build", "--sdist", "--no-isolation", "--outdir", folder, folder=ROOT)
        run(*python, "pip", "wheel", "--no-deps", next(folder.glob("*.tar.gz")), folder=folder)

    return next(once("dist", build).glob("*.whl")).as_uri()


@pytest.fixture(scope="session")
def python(once):
    def create(version, folder):
        options = ("--yes", "--channel=conda-forge", "--prefix", folder)
        run("micromamba", "create", *options, f"python={version}", folder=folder.parent)

    def make(version):
        needs(shutil.which("micromamba"), "micromamba, for other versions of Python")
        return once(f"python-{version}", lambda folder: create(version, folder)) / "bin/python"

    return make


@needs_gigabytes
def test_each_form_runs_the_main_job(wheel, checkpoint, scratch):
    """The forms have the same dependencies, which take most of the time to install."""
    run(sys.executable, "-m", "venv", "env", folder=scratch)
    # Older versions of pip refuse a URL without a host.
    git = ROOT.as_uri().replace("file://", "git+file://localhost")
    for url in (wheel, git):
        install("--no-compile", *PINNED, f"edgellm[cpu,export] @ {url}", folder=scratch)
        run(EDGELLM, "export", checkpoint("llama-gqa-tied"), "-o", "floats", folder=scratch)
        run(EDGELLM, "quantize", "floats", "-o", "small", folder=scratch)
        assert output_of(EDGELLM, "run", "small", *PROMPT, folder=scratch)["text"]
        assert 0 < output_of(EDGELLM, "drift", "small", "--json", folder=scratch)["mean_kl"] < 0.1
        assert output_of(EDGELLM, "bench", "small", "--json", folder=scratch)["native_kernels"]
        run("env/bin/pip", "uninstall", "--yes", "edgellm", folder=scratch)
        for made in ("floats", "small"):
            shutil.rmtree(scratch / made)


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13"])
def test_the_runtime_alone_is_small_and_works_on_each_python(
    version, python, wheel, bundle, scratch
):
    run(python(version), "-m", "venv", "env", folder=scratch)
    install(f"edgellm[cpu] @ {wheel}", folder=scratch)
    size = sum(path.stat().st_size for path in scratch.glob("env/lib/**/*") if path.is_file())
    print(f"Python {version}: {size / 1e6:.0f} MB")
    assert size < 300e6
    expected = "".join(edgellm.load(bundle()).generate("a b", max_tokens=8, regex="[a-c]+"))
    options = ("--raw", "--regex=[a-c]+", *PROMPT)
    assert output_of(EDGELLM, "run", bundle(), *options, folder=scratch)["text"] == expected
    run(EDGELLM, "doctor", folder=scratch)
    install("--no-compile", f"edgellm[serve] @ {wheel}", folder=scratch)
    run("env/bin/python", "-c", "import edgellm.server.app", folder=scratch)


def test_jetpacks_old_stack_is_not_upgraded(python, wheel, bundle, scratch):
    run(python("3.10"), "-m", "venv", "env", folder=scratch)
    old = ("numpy==1.26.4", "onnxruntime==1.23.2")
    install("--no-compile", *old, folder=scratch)
    install("--no-compile", f"edgellm @ {wheel}", folder=scratch)
    assert set(old) <= set(run("env/bin/pip", "freeze", folder=scratch).split())
    assert output_of(EDGELLM, "run", bundle(precision="int4"), *PROMPT, folder=scratch)["text"]
