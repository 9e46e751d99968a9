"""The docs' examples, as they are written. A tiny checkpoint stands under each model's name."""

import json
import re
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

from edgellm.cli import main
from tests.server.support import serving
from tests.support import ROOT

PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
STAND_INS = {
    "MODEL": "llama-gqa-tied",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama-gqa-tied",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "llama-gqa-tied",
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "bert-reranker",
    "dslim/bert-base-NER": "bert-token",
    "google/flan-t5-small": "flan-t5",
}
# These install, build or reach a board. The others have tests of their own, on published models.
NOT_HERE = re.compile(r"(pip|make|scp|ssh|edgellm serve|python examples|\.venv/bin/pytest)\b")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.fixture
def reader(checkpoint, short_calibration, tmp_path, monkeypatch):
    """A folder with what the pages take for granted."""
    for name, case in STAND_INS.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(checkpoint(case))
    (tmp_path / "passages.txt").write_text("a cat\na dog\n")
    (tmp_path / "chats.jsonl").write_text(blocks("data.md", "json")[0])
    monkeypatch.chdir(tmp_path)
    yield tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")])
def test_the_commands_of_a_page(page, reader, bundle):
    if page != "README.md":  # which makes it
        (reader / "smol-int4").symlink_to(bundle(precision="int4"))
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if NOT_HERE.match(line):
            continue
        given, _, command = line.rpartition(" | ")
        program, *arguments = shlex.split(command, comments=True)
        if program != "edgellm":
            tool = ROOT / sys.prefix / "bin" / program
            subprocess.run([tool, *arguments], check=True, capture_output=True)
            continue
        result = CliRunner().invoke(main, arguments, input=" ".join(shlex.split(given)[1:]))
        assert result.exit_code == 0, (line, result.output)


def test_the_python_calls(reader):
    names = {}
    exec(blocks("usage.md", "python")[0], names)
    assert names["logits"].shape == (2, 300)


def test_the_servers_client(reader, bundle, capsys):
    (reader / "smol-int4").symlink_to(bundle(precision="int4"))
    with serving("smol-int4") as server:
        exec(blocks("serving.md", "python")[0].replace(":8000", f":{server.port}"))
    assert capsys.readouterr().out.strip()


def test_the_drift_test(reader, bundle):
    (reader / "smol-int4").symlink_to(bundle(precision="int8"))
    names = {}
    exec(blocks("drift.md", "python")[0], names)
    names["test_the_bundle_stays_close"]()


def test_the_device_profile(reader):
    (reader / "board.json").write_text(blocks("devices.md", "json")[0])
    result = CliRunner().invoke(main, ["plan", "MODEL", "--device", "board.json", "--json"])
    assert json.loads(result.stdout)["device"] == "my-board"


def test_the_guide_quotes_its_family_as_it_is():
    sources = "".join(
        (ROOT / p).read_text() for p in ("edgellm/models/families/gpt_neo.py", "tests/cases.py")
    )
    for block in blocks("adding-a-family.md", "python"):
        for line in block.splitlines():
            assert line.strip() in sources


def test_every_link_leads_somewhere():
    def anchors(text):
        titles = re.findall(r"(?m)^#+ (.*)", text)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page, text in PAGES.items():
        folder = ROOT if page == "README.md" else ROOT / "docs"
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            path = folder / (target or page)
            assert path.exists(), (page, target)
            assert not anchor or anchor in anchors(path.read_text()), (page, target, anchor)
