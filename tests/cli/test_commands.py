import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from click.testing import CliRunner

import edgellm
from edgellm.cli import main
from edgellm.runtime.backends.libraries import kernel_sets
from tests.support import CLI, edit_json, run_python

SAMPLED = ("--max-tokens", 12, "--temperature", 2, "--seed", 1)
OPTIONS = {"max_tokens": 12, "temperature": 2, "seed": 1}


def command(*arguments, status=0, typed=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), typed, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def as_json(*arguments):
    return json.loads(command(*arguments, "--json").stdout)


def user(content):
    return {"role": "user", "content": content}


def test_constraints_come_from_files_as_people_save_them(bundle, tmp_path):
    (tmp_path / "schema").write_text('{"enum":\r\n[7]}\r\n', "utf-8-sig")
    (tmp_path / "grammar").write_text('start: "7"\r\n\r\n', "utf-8-sig")
    for option in (("--json-schema", tmp_path / "schema"), ("--grammar", tmp_path / "grammar")):
        assert as_json("run", bundle(), "the", *option, "--draft", bundle("jamba"))["text"] == "7"


def test_from_checkpoint_to_drift(own_checkpoint, tmp_path):
    floats, small = tmp_path / "floats", tmp_path / "small"
    assert as_json("export", own_checkpoint, "-o", floats)["precision"] == "fp32"
    report = command(
        "quantize",
        floats,
        "-o",
        small,
        "--precision",
        "int4",
        "--method",
        "rtn",
        "--kv-cache",
        "int8",
    ).stdout
    assert "in int4" in report
    assert as_json("inspect", small)["state_bytes"]["stored_as"] == "int8"
    assert "Left in float" in report
    assert as_json("drift", small, "--chunks", 2)["tokens"] == 510
    assert "Same top token" in command("drift", small, "--chunks", 1).stdout
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [user("the sky")]}))
    assert (
        "halves of 1 chat\n" in command("drift", small, "--text", tmp_path / "chats.jsonl").stdout
    )
    speed = as_json("bench", small, "--prompt-tokens", 20, "--new-tokens", 3, "--threads", 1)
    assert (speed["prompt_tokens"], speed["new_tokens"], speed["threads"]) == (20, 3, 1)
    assert speed["kernels"] == kernel_sets()[0]


def test_run_prints_what_python_returns(bundle):
    model = edgellm.load(bundle())
    chat = "".join(model.chat([{"role": "system", "content": "b"}, user("the")], **OPTIONS))
    assert (
        command("run", bundle(), "the", "--system", "b", *SAMPLED).stdout_bytes
        == f"{chat}\n".encode()
    )
    raw = as_json("run", bundle(), "the", "--raw", *SAMPLED)
    assert raw["text"] == "".join(model.generate("the", **OPTIONS))
    assert (raw["prompt_tokens"], raw["new_tokens"], raw["finish_reason"]) == (2, 12, "length")


def test_chat_remembers_until_cleared(bundle):
    model = edgellm.load(bundle())
    first = "".join(model.chat([user("a")], **OPTIONS))
    history = [user("a"), {"role": "assistant", "content": first}, user("b")]
    second = "".join(model.chat(history, **OPTIONS))
    result = command("chat", bundle(), *SAMPLED, typed="\ufeffa\r\n\nb\n/clear\na\n/exit\nb\n")
    assert result.stdout_bytes == f"{first}\n{second}\n{first}\n".encode()


def test_run_exports_a_checkpoint_once_and_again_when_it_changes(own_checkpoint):
    def notes():
        return command("run", own_checkpoint, "the", "--max-tokens", 1).stderr

    assert "Exporting" in notes()
    assert "Using the int8 export" in notes()
    edit_json(own_checkpoint / "config.json", rms_norm_eps=0.5)
    (own_checkpoint / "model.onnx").touch()
    assert "Exporting" in notes()
    cached = Path(notes().splitlines()[0].split(" in ")[1])
    (cached / "edgellm.json").write_text("damaged")
    assert "Exporting" in notes()


def test_text_that_the_terminal_cannot_encode(bundle):
    result = command("chat", bundle(), typed=b"caf\xe9\n", status=1)
    assert "not valid UTF-8" in result.stderr
    arguments = ["run", bundle(), "a", "--max-tokens", 200, "--temperature", 9, "--seed", 0]
    done = run_python(
        CLI,
        *arguments,
        PYTHONIOENCODING="cp437",
        encoding="cp437",
    )
    assert "?" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "{bundle}", "c" * 2000], "do not fit"),
        (["run", "{bundle}", "a", "--precision", "int4"], "is a bundle in fp32"),
        (["bench", "{bundle}", "--prompt-tokens", 1024], "do not fit"),
        (["inspect", "{empty}/config.json"], "does not exist"),
        (["drift", "{empty}"], "not a bundle"),
        (["export", "{empty}", "-o", "{empty}/out"], "no config.json"),
    ],
)
def test_an_error_is_one_line_on_stderr(arguments, message, bundle, tmp_path):
    result = command(*(str(a).format(bundle=bundle(), empty=tmp_path) for a in arguments), status=1)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert message in result.stderr


WITHOUT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split(",")))
from edgellm.cli import main
main()
"""


def test_without_the_extras(bundle, tmp_path):
    heavy = "torch,transformers,onnx,onnx_ir,onnxscript,huggingface_hub,safetensors"
    assert run_python(WITHOUT, heavy, "run", bundle(), "a", *SAMPLED).stdout.strip()
    done = run_python(WITHOUT, heavy, "quantize", bundle(), "-o", tmp_path / "out", check=False)
    assert "`export` extra" in done.stderr
    done = run_python(WITHOUT, "onnxruntime", "run", bundle(), "a", check=False)
    assert done.stderr.startswith("Error: ONNX Runtime is not installed")


def test_drift_fails_a_build_and_still_writes_its_page(bundle, tmp_path):
    text, page = tmp_path / "text.txt", tmp_path / "drift.html"
    text.write_text('"><script>alert(1)</script><img src=x> the ' * 20)
    options = (bundle(precision="int4"), "--text", text, "--html", page)
    assert "Weight quantization" in command("drift", *options, "--max-kl", 1).stdout
    page.unlink()
    result = command("drift", *options, "--max-kl", 1e-6, "--json", status=1)
    assert json.loads(result.stdout)["mean_kl"] > 1e-6
    assert "above the limit of 1e-06" in result.stderr

    tags, words, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = words.append
    parser.feed(page.read_text())
    assert "<script>" in "".join(words)
    assert [tag for tag, _ in tags].count("svg") == 2
    assert not [tag for tag, given in tags if tag == "script" or {"src", "href"} & set(given)]
    for wrong in (text, tmp_path / "absent" / "a.html", options[0] / "weights.bin"):
        assert "--html" in command("drift", *options, "--html", wrong, status=1).stderr
