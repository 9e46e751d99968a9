"""The tokenizer's, templates' and generation files, against what transformers makes of them."""

import base64
import json
import shutil

import msgspec
import pytest
from transformers import AutoTokenizer, GenerationConfig

import edgellm
from edgellm import EdgellmError
from edgellm.bundle.manifest import Source
from edgellm.checkpoints import files as checkpoint_files
from edgellm.checkpoints.files import Files, locate
from edgellm.checkpoints.source import read_checkpoint
from edgellm.checkpoints.text.assets import read_text_assets
from edgellm.exporters.optimum.folder import optimum_files
from edgellm.models.build import build_model
from edgellm.runtime.text.chats import ChatTokenizer
from edgellm.runtime.text.tokenizer import TextTokenizer
from tests.support import END, EOS, TEMPLATE, edit_json, save_tokenizer, save_word_tokenizer

SETTINGS, GENERATION = "tokenizer_config.json", "generation_config.json"
JINJA, TOOL_USE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
PROMPT = "the cat<new> a,<end> 夢"
CHAT = [{"role": "user", "content": "the cat"}]
TOOLS = [{"type": "function", "function": {"name": "add"}}]
WITH_TOOLS = "{{ tools | tojson }}" + TEMPLATE
NAMED = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": WITH_TOOLS}]


def write(folder, changes):
    """None removes a file, text replaces it, and a dict is merged into it."""
    for name, change in changes.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if change is None:
            path.unlink()
        elif isinstance(change, dict) and path.exists():
            edit_json(path, **change)
        else:
            path.write_text(change if isinstance(change, str) else json.dumps(change))
    return folder


def assets(source, adapter=None):
    files = source if isinstance(source, Files) else locate(str(source))
    config = files.read_json("config.json")
    tuned = adapter and Files(Source("folder", str(adapter), ""), adapter)
    return read_text_assets(files, config, build_model(config), tuned)


def assert_same_ids(read, tokenizer):
    text = TextTokenizer(read.files["tokenizer.json"], 1024)
    chats = ChatTokenizer(text, read.files, read.special_tokens)
    assert text.encode(PROMPT) == tokenizer(PROMPT).input_ids
    assert text.decode(text.encode(PROMPT)) == tokenizer.decode(
        text.encode(PROMPT), skip_special_tokens=True
    )
    for tools in (None, TOOLS) if "tool_use" in tokenizer.chat_template else (None,):
        expected = tokenizer.apply_chat_template(CHAT, tools, add_generation_prompt=True)
        assert chats.encode(CHAT, tools) == expected["input_ids"]


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({}, ""),
        ({"added_tokens.json": {"<new>": 292}}, ""),
        ({SETTINGS: {"added_tokens_decoder": {"292": {"content": "<new>", "lstrip": True}}}}, ""),
        (
            {"added_tokens.json": {"<new>": 292}, SETTINGS: {"added_tokens_decoder": {}}},
            "added_tokens.json is ignored",
        ),
        ({"special_tokens_map.json": {"bos_token": "<end>"}}, "not tokenizer_config.json's '<s>'"),
        (
            {
                "special_tokens_map.json": {"bos_token": "<end>"},
                SETTINGS: {"added_tokens_decoder": {}},
            },
            "not special_tokens_map.json's '<end>'",
        ),
        ({SETTINGS: {"additional_special_tokens": ["<new>"]}}, ""),
        (
            {SETTINGS: {"extra_special_tokens": {"turn_token": "<new>"}}, JINJA: "{{turn_token}}"},
            "",
        ),
        ({SETTINGS: {"turn_token": "<new>"}, JINJA: "{{ turn_token }}"}, ""),
        ({SETTINGS: {"add_bos_token": True, "add_eos_token": False}}, ""),
        ({SETTINGS: {"add_bos_token": False}}, "add_bos_token in tokenizer_config.json is ignored"),
        ({SETTINGS: {"add_eos_token": True}}, "add_eos_token in tokenizer_config.json is ignored"),
        ({SETTINGS: {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}}, ""),
        ({SETTINGS: {"tokenizer_class": "LlamaTokenizer", "legacy": True}}, ""),
        ({SETTINGS: {"clean_up_tokenization_spaces": True}}, ""),
        ({SETTINGS: {"sanitize_control_tokens": True}}, ""),
        ({SETTINGS: {"auto_map": {"AutoTokenizer": ["a.B", None]}}}, "code is not run"),
        ({SETTINGS: {"chat_template": TEMPLATE}, JINJA: None}, ""),
        ({SETTINGS: {"chat_template": "older"}}, "template in tokenizer_config.json differs"),
        ({"chat_template.json": {"chat_template": "older"}}, "in chat_template.json differs"),
        ({SETTINGS: {"chat_template": NAMED}, JINJA: None}, ""),
        ({TOOL_USE: WITH_TOOLS}, ""),
        ({"additional_chat_templates/default.jinja": "newer"}, ""),
        ({"additional_chat_templates/a b.jinja": "x"}, "'a b' is left out"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_ids_are_those_of_transformers(changes, told, own_checkpoint, caplog):
    read = assets(write(own_checkpoint, changes))
    notices = [record.message for record in caplog.records if record.name == "edgellm"]
    assert [told in notice for notice in notices] == [True] * bool(told)
    assert_same_ids(read, AutoTokenizer.from_pretrained(own_checkpoint, trust_remote_code=False))
    assert not read.generation.clean_up_tokenization_spaces


def test_the_file_for_this_version_of_transformers_is_read(own_checkpoint):
    versioned = shutil.copy(
        own_checkpoint / "tokenizer.json", own_checkpoint / "tokenizer.4.0.json"
    )
    edit_json(versioned, pre_tokenizer=None)
    listed = ["tokenizer.4.0.json", "tokenizer.99.0.json"]
    write(own_checkpoint, {SETTINGS: {"fast_tokenizer_files": listed}})
    assert_same_ids(assets(own_checkpoint), AutoTokenizer.from_pretrained(own_checkpoint))


def test_mistrals_own_vocabulary_is_read(own_checkpoint):
    pieces = [*(bytes([byte]) for byte in range(256)), b"th", b"the"]
    special = ["<unk>", "<s>", "</s>", "<end>"]
    tekken = {
        "config": {"pattern": r" ?\w+|\W", "default_num_special_tokens": 4, "version": "v7"},
        "vocab": [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces],
        "special_tokens": [{"rank": i, "token_str": token} for i, token in enumerate(special)],
    }
    write(own_checkpoint, {"tokenizer.json": None, "tekken.json": tekken})
    assert_same_ids(assets(own_checkpoint), AutoTokenizer.from_pretrained(own_checkpoint))


@pytest.mark.parametrize("fixed", [True, None])
def test_a_mistral_tokenizer_is_corrected_only_if_it_asks(fixed, own_checkpoint, caplog):
    saved = json.loads((own_checkpoint / "tokenizer.json").read_text())
    saved["model"]["vocab"] |= {f"x{i}": i for i in range(292, 100_100)}  # or it is not looked at
    changes = {
        "tokenizer.json": saved,
        "config.json": {"model_type": "mistral", "transformers_version": "4.50.0"},
        SETTINGS: {"fix_mistral_regex": fixed} if fixed else {},
    }
    read = assets(write(own_checkpoint, changes))
    assert ("set fix_mistral_regex to true" in caplog.text) == (not fixed)
    assert (b'"Split"' in read.files["tokenizer.json"]) == bool(fixed)
    assert_same_ids(read, AutoTokenizer.from_pretrained(own_checkpoint))


def test_bpe_dropout_is_turned_off(own_checkpoint, caplog):
    expected = AutoTokenizer.from_pretrained(own_checkpoint)
    model = json.loads((own_checkpoint / "tokenizer.json").read_text())["model"]
    write(own_checkpoint, {"tokenizer.json": {"model": model | {"dropout": 1.0}}})
    assert_same_ids(assets(own_checkpoint), expected)
    assert "dropout" in caplog.text


def test_a_hub_model_is_fetched_by_name_and_known_by_its_id(own_checkpoint, monkeypatch):
    def download(_, name, *__):
        return own_checkpoint / name if (own_checkpoint / name).exists() else None

    expected = AutoTokenizer.from_pretrained(write(own_checkpoint, {TOOL_USE: WITH_TOOLS}))
    write(own_checkpoint, {SETTINGS: {"tokenizer_class": "LlamaTokenizer", "legacy": True}})
    monkeypatch.setattr(checkpoint_files, "_download", download)
    # transformers knows that this series names the wrong class.
    source = Source("hub", "deepseek-ai/DeepSeek-R1-Distill-Llama-8B", "0" * 40)
    assert_same_ids(assets(Files(source, own_checkpoint / "unlisted")), expected)


@pytest.mark.parametrize(
    ("template", "is_used"),
    [(TEMPLATE, True), ("{% for part in messages[0].content %}{{ part.text }}{% endfor %}", False)],
)
def test_a_processors_template_serves_if_it_takes_text(template, is_used, own_checkpoint, caplog):
    write(own_checkpoint, {JINJA: None, "chat_template.json": {"chat_template": template}})
    assert assets(own_checkpoint).files.get(JINJA) == (template.encode() if is_used else None)
    assert "chat_template.json" in caplog.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({SETTINGS: {"split_special_tokens": True}}, "split_special_tokens"),
        (
            {
                SETTINGS: {"sanitize_control_tokens": True, "chat_control_tokens": ["<new>"]},
                "added_tokens.json": {"<new>": 292},
            },
            "sanitize_control_tokens",
        ),
        ({SETTINGS: {"tokenizer_class": "ByT5Tokenizer"}}, "is a ByT5Tokenizer"),
        ({SETTINGS: {"fast_tokenizer_files": ["../tokenizer.4.0.json"]}}, "fast_tokenizer_files"),
        ({SETTINGS: {"fast_tokenizer_files": 3}}, "fast_tokenizer_files"),
        ({SETTINGS: {"chat_template": 3}, JINJA: None}, "chat_template must be"),
        ({"chat_template.json": {"chat_template": [1]}}, "chat_template must be"),
        ({"tokenizer.json": "{"}, "Cannot read the tokenizer"),
        ({GENERATION: {"penalty_alpha": 0.6, "top_k": 4}}, "penalty_alpha"),
        ({GENERATION: {"watermarking_config": {"bias": 2}}}, "watermarking_config"),
        ({GENERATION: {"bad_words_ids": [5]}}, "bad_words_ids"),
        ({GENERATION: {"sequence_bias": [[[5], "x"]]}}, "sequence_bias"),
        ({GENERATION: {"sequence_bias": {"5": 1}}}, "sequence_bias"),
        ({GENERATION: {"eos_token_id": "</s>"}}, "generation_config.json has a bad value"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_what_is_rare_or_damaged_is_refused_by_name(changes, cause, own_checkpoint):
    with pytest.raises(EdgellmError, match=cause):
        assets(write(own_checkpoint, changes))


@pytest.mark.parametrize(
    "saved",
    [
        {JINJA: "tuned {{ messages[0].content }}"},
        {SETTINGS: {"chat_template": "tuned {{ eos_token }}", "eos_token": "<end>"}},
        {"added_tokens.json": {"<new>": 292}, "special_tokens_map.json": {"eos_token": "<end>"}},
    ],
    ids=["template", "settings", "tokens"],
)
def test_an_adapters_files_lie_over_the_bases(saved, own_checkpoint, tmp_path, caplog):
    read = assets(own_checkpoint, write(tmp_path / "adapter", saved))
    assert "the rest of its tokenizer is the base model's" in caplog.text
    write(own_checkpoint, saved | ({JINJA: None} if SETTINGS in saved else {}))
    expected = AutoTokenizer.from_pretrained(own_checkpoint)
    assert_same_ids(read, expected)
    assert expected.eos_token_id in read.generation.stop_ids


def test_an_adapters_older_tokenizer_replaces_the_bases(own_checkpoint, tmp_path, caplog):
    settings = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True}
    vocab = {token: i for i, token in enumerate(["<|endoftext|>", *"thecaĠ", "th"])}
    saved = {SETTINGS: settings, "vocab.json": vocab, "merges.txt": "#version: 0.2\nt h\n"}
    read = assets(own_checkpoint, write(tmp_path / "adapter", saved))
    expected = AutoTokenizer.from_pretrained(tmp_path / "adapter")("the cat").input_ids
    text = TextTokenizer(read.files["tokenizer.json"], 99)
    assert text.encode("the cat") == expected == [0, 7, 3, 6, 4, 5, 1]
    assert JINJA not in read.files and "adapter's tokenizer has no chat template" in caplog.text


def test_an_adapters_generation_config_is_passed_over(own_checkpoint, tmp_path, caplog):
    adapter = write(tmp_path / "adapter", {GENERATION: {"repetition_penalty": 2.0}})
    save_tokenizer(adapter)
    assert assets(own_checkpoint, adapter).generation == assets(own_checkpoint).generation
    assert "repetition_penalty in the adapter's generation_config.json" in caplog.text


@pytest.mark.parametrize(
    ("changes", "expected", "told"),
    [
        ({"config.json": {"min_length": 5}}, {"min_length": 0}, "min_length in config.json"),
        ({"config.json": {"min_length": 5}, GENERATION: None}, {"min_length": 5}, ""),
        (
            {"config.json": {"force_bos_token_to_be_generated": True}, GENERATION: None},
            {"forced_bos_token_id": 1},
            "",
        ),
        ({GENERATION: {"temperature": 0.6}}, {"temperature": 0}, "but not do_sample"),
        (
            {GENERATION: {"temperature": 1.0, "top_k": 50, "max_length": 20}},
            {"max_length": None},
            "",
        ),
        ({GENERATION: {"do_sample": True, "penalty_alpha": 0.6}}, {"top_k": 50}, ""),
        ({GENERATION: {"do_sample": True, "typical_p": 0.5}}, {"typical_p": 0.5}, ""),
        ({GENERATION: {"presence_penalty": 1.5}}, {"presence_penalty": 1.5}, "edgellm applies"),
        ({GENERATION: {"num_return_sequences": 2}}, {}, "one reply"),
        ({GENERATION: {"forced_decoder_ids": [[1, 2]]}}, {}, "forced_decoder_ids"),
        (
            {"config.json": {"eos_token_id": END}},
            {"stop_ids": (EOS, END)},
            "also stop at the ids [3]",
        ),
        (
            {GENERATION: {"eos_token_id": [END]}},
            {"stop_ids": (EOS, END)},
            "also stop at the ids [2]",
        ),
        ({"config.json": {"eos_token_id": 270}}, {"stop_ids": (EOS,)}, "go on past"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_generation_options(changes, expected, told, own_checkpoint, caplog):
    generation = assets(write(own_checkpoint, changes)).generation
    found = msgspec.structs.asdict(generation) | msgspec.structs.asdict(generation.sampling)
    assert {key: found[key] for key in expected} == expected
    assert told in caplog.text and len(caplog.records) == bool(told)


def test_named_templates_reach_a_bundle_and_an_optimum_folder(own_checkpoint, tmp_path):
    options = {"suppress_tokens": [5], "bad_words_ids": [[6, 7]], "sequence_bias": [[[8], 1.0]]}
    options |= {"do_sample": True, "typical_p": 0.5, "top_k": 0, "repetition_penalty": 1.1}
    expected = AutoTokenizer.from_pretrained(
        write(own_checkpoint, {TOOL_USE: WITH_TOOLS, GENERATION: options})
    )
    reply = edgellm.load(edgellm.export(own_checkpoint, tmp_path / "out")).chat(CHAT, TOOLS)
    prompt = expected.apply_chat_template(CHAT, TOOLS, add_generation_prompt=True)
    assert reply.prompt_ids == prompt["input_ids"]

    files = optimum_files(read_checkpoint(locate(str(own_checkpoint))))
    folder = write(tmp_path / "optimum", {name: file.decode() for name, file in files.items()})
    assert AutoTokenizer.from_pretrained(folder).chat_template == expected.chat_template
    written = GenerationConfig.from_pretrained(folder)
    assert {key: getattr(written, key) for key in options} == options


def test_spaces_are_cleaned_up_where_transformers_would(own_checkpoint, tmp_path):
    save_word_tokenizer(own_checkpoint)
    settings = {"clean_up_tokenization_spaces": True, "tokenizer_class": "TokenizersBackend"}
    write(own_checkpoint, {SETTINGS: settings, "tokenizer.json": {"decoder": None}})
    tokenizer = AutoTokenizer.from_pretrained(own_checkpoint)
    model = edgellm.load(edgellm.export(own_checkpoint, tmp_path / "out"))
    favoured = dict.fromkeys(tokenizer.convert_tokens_to_ids([*"a.,"]), 100)
    reply = model.chat(CHAT, logit_bias=favoured, temperature=5, seed=0, max_tokens=20)
    assert "".join(reply) == tokenizer.decode(reply.ids) != model.text.decode(reply.ids)


def test_a_constrained_reply_keeps_its_spaces(own_bundle):
    edit_json(own_bundle / "edgellm.json", generation={"clean_up_tokenization_spaces": True})
    assert "".join(edgellm.load(own_bundle).chat(CHAT, regex="a ,")) == "a ,"
