"""Data sets in their usual layouts and formats."""

import csv
import gzip
import json
import os
import tracemalloc

import pytest

from edgellm import EdgellmError
from edgellm.data import files
from edgellm.data.files import read_documents
from edgellm.data.layouts import Chat


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


SYSTEM, ASKED, ANSWERED = turn("system", "s"), turn("user", "q"), turn("assistant", "a")
CHAT = [ASKED, ANSWERED]
WITH_CONTEXT = [turn("user", "q\n\nc"), ANSWERED]
TEXTS = ['thé, "au"\u2028lait', "two\nlines; a\ttab ]}", "🦜"]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.jsonl"):
        content = json.dumps(content) if isinstance(content, list | dict) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [d.messages if isinstance(d, Chat) else d for d in read_documents(tmp_path / name)]

    return read


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "t", "content": "other"}, "t"),
        ({"content": "t", "path": "a.py"}, "t"),
        ({" Article": "t"}, "t"),
        ({"text": "t", "instruction": "q", "output": "a"}, "t"),
        ({"text": "t", "messages": None}, "t"),
        ({"messages": CHAT, "text": "t"}, CHAT),
        (CHAT, CHAT),
        ({"messages": [turn("user", [{"type": "text", "text": "q"}], name=None), ANSWERED]}, CHAT),
        ({"messages": [turn("developer", "s"), *CHAT]}, [SYSTEM, *CHAT]),
        ({"conversations": shared(("system", "s"), ("human", "q"), ("gpt", "a"))}, [SYSTEM, *CHAT]),
        ({"conversations": shared(("Human", "q"), ("gpt", "a")), "system": "s"}, [SYSTEM, *CHAT]),
        ({"conversation": json.dumps(CHAT)}, CHAT),
        ({"conversation": "[Ann] Hello"}, "[Ann] Hello"),
        ({"instruction": "q", "input": "", "output": "a"}, CHAT),
        ({"instruction": "q", "input": "c", "output": "a"}, WITH_CONTEXT),
        ({"instruction": "q", "output": "a", "history": [["q", "a"]]}, CHAT * 2),
        ({"instruction": "q", "context": "c", "response": "a", "category": "x"}, WITH_CONTEXT),
        ({"input": "q", "output": "a"}, CHAT),
        ({"prompt": "q", "completion": "a"}, CHAT),
        ({"prompt": [SYSTEM, ASKED], "completion": [ANSWERED]}, [SYSTEM, *CHAT]),
        ({"prompt": "", "completion": "t"}, "t"),
        ({"prompt": "q"}, [ASKED]),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, CHAT),
        ({"prompt": "q", "chosen": CHAT, "rejected": [ASKED]}, CHAT),
        ({"prompt": [ASKED], "chosen": [ANSWERED]}, CHAT),
        ({"chosen": CHAT}, CHAT),
        ({"chosen": "Human: q", "rejected": "b"}, "Human: q"),
        ({"conversations": shared(("human", "q")), "chosen": shared(("gpt", "a"))[0]}, CHAT),
        ({"system_prompt": "s", "question": "q", "response": "a"}, [SYSTEM, *CHAT]),
        ({"question": "q", "answer": 0}, [ASKED, turn("assistant", "0")]),
    ],
)
def test_each_layout(record, expected, read):
    assert read(json.dumps(record)) == [expected]
    assert read(f"{json.dumps(record)}\n" * 2) == [expected] * 2
    assert read([record] * 2, "data.json") == [expected] * 2
    assert read({"data": [record] * 2}, "data.json") == [expected] * 2


def test_tool_calls_in_both_spellings(tmp_path):
    function, called = {"name": "f", "parameters": {}}, {"name": "f", "arguments": {"x": 1}}
    tool, call = ({"type": "function", "function": part} for part in (function, called))
    as_text = {"function": called | {"arguments": '{"x": 1}'}}
    turns = ("human", "q"), ("function_call", json.dumps(called)), ("observation", "r")
    records = [
        {
            "messages": [ASKED, turn("assistant", None, tool_calls=[as_text]), turn("tool", "r")],
            "tools": [tool],
        },
        {"conversations": shared(*turns), "tools": json.dumps([function])},
    ]
    (tmp_path / "a.json").write_text(json.dumps(records))
    calls, result = [call | {"id": "0" * 9}], turn("tool", "r", tool_call_id="0" * 9)
    expected = [ASKED, turn("assistant", "", tool_calls=calls), result]
    assert read_documents(tmp_path / "a.json") == [Chat(expected, [tool], 1)] * 2


FORMS = {
    "windows.JSONL": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "joined.ndjson": "".join(f"\ufeff{json.dumps(record)}\n" for record in RECORDS),
    "lines.json": LINES,
    "pretty.json": json.dumps(RECORDS, indent=2),
    "pretty.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "strings.json": json.dumps(TEXTS),
    "column.json": json.dumps({"text": TEXTS}),
    "wrapped.json": json.dumps({"tags": [{"id": 1}], "prompt": "p", "train": RECORDS, "n": 3}),
    "lines.txt": LINES,
    "array": json.dumps(RECORDS, indent=1),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_json(name, read):
    assert read(FORMS[name], name) == TEXTS


@pytest.mark.parametrize(
    ("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t"), ("a.txt", "\t")]
)
def test_tables(name, delimiter, tmp_path):
    texts, limit = [*TEXTS, "long " * 40_000], csv.field_size_limit()
    with (tmp_path / name).open("w", encoding="utf-8-sig", newline="") as file:
        rows = [["", "Question", "Answer"], *(["1", text, "a"] for text in texts), ["", "", ""]]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    chats = read_documents(tmp_path / name)
    assert [chat.messages for chat in chats] == [[turn("user", t), ANSWERED] for t in texts]
    assert [chat.line for chat in chats] == [2, 3, 5, 6]
    assert csv.field_size_limit() == limit


def test_tables_as_people_type_them(read):
    assert read('text\tlabel\n"Go" he said\t1\nb\t0', "a.tsv") == ['"Go" he said', "b"]
    assert read('id, text\n1, "a, b"', "a.csv") == ["a, b"]
    assert read("sep=,\ntext\nOne, two\n", "a.csv") == ["One, two"]


@pytest.mark.parametrize(
    "text",
    ["[1] Smith", "[INST] Hi [/INST]", "{{ name }}", "Images, text, and sound\na, b", "text"],
)
def test_prose_stays_prose(text, read, caplog):
    assert read(text, "a.txt") == [text] and not caplog.messages


def test_rows_without_text_are_skipped_with_one_notice(read, caplog):
    empty = [
        {"id": 0, "text": None},
        {"text": " "},
        {"text": float("nan")},
        {"messages": []},
        None,
        {"id": 1},
    ]
    empty += [{}, {"messages": [turn("user", None), turn("assistant", "")]}]
    assert read("\n".join(map(json.dumps, [{"text": "a"}, *empty, {"text": "b"}]))) == ["a", "b"]
    (message,) = caplog.messages
    assert "Skipped 8 of the 10 records" in message and "line 2" in message


def test_choices_are_told(read, caplog):
    read({"test": [{"question": "q", "gold": "a"}]}, "a.txt")
    for choice in ("starts like JSON", "these are used: question.", "its list 'test'"):
        assert choice in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", " \n", "is empty"),
        ("a.jsonl", '{"text": null}', "no record with text"),
        pytest.param("a.jsonl", "[]\n" * 200_000 + '"a"', "no record with text", id="too many"),
        ("a.jsonl", '{"text": "a"}\n{"text":', "Line 2 of .* is not JSON .*ends too early"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "is not JSON .*ends too early"),
        ("a.txt", "{'text': 'a'}", "Line 1 of .* is not JSON .*double quotes"),
        ("a.txt", '{"text": "a"}\n\n{"en": "a", "fr": "b"}', "Line 3 .*'en', 'fr'.* \"messages\""),
        ("a.json", '{"data": [\n{"en": "a"}]}', "Line 2 .*fields are 'en'"),
        ("a.json", '{"text": {"0": "a"}}', 'orient="records"'),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "Line 1 .*Message 1 needs a string"),
        ("a.jsonl", [turn("user", [{"type": "image_url"}])], "Line 1 .*'image_url'"),
        ("a.jsonl", "[1, 2]", "Line 1 .*neither a text nor a record"),
        ("a.jsonl", r'{"text": "\ud83d"}', "Line 1 .*half of a character"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="deep"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16"), "Save it as UTF-8"),
        ("a.csv", "en,fr\na,b", "Line 1 .*'en', 'fr'.* \"messages\""),
        ("a.csv", "id,text\n1,a\n2,b, c", "Line 3 .*3 cells, and the header has 2"),
        ("a.csv", 'id,text\n1,"a\n2,b', "Line 2 .*stray quotation mark"),
        ("a.csv", "messages\n[{'role': 'user'}]", "Line 2 .*not a list"),
        ("a b.parquet", "PAR1", r"a Parquet file.*from_parquet.* '.*a b\.parquet'$"),
        ("a.jsonl.zst", "(", "zstd -dk"),
        ("a.jsonl.gz", LINES, "Not a gzipped file"),
        pytest.param("a.gz", FORMS["lines.jsonl.gz"][:-20], "Cannot unpack", id="cut gzip"),
    ],
)
def test_bad_files(name, content, message, read):
    with pytest.raises(EdgellmError, match=message):
        read(content, name)


@pytest.mark.parametrize(
    ("name", "start", "row"),
    [
        ("a.jsonl", "", '{"text": "\\ud83e\\udd9c", "x": [null, -1.5e3, "%s"]}\n'),
        ("a.json", '{"data": [', '{"text": "\\ud83e\\udd9c", "x": [false, "%s"]}, '),
        ("a.tsv", "text\tx\n", '🦜\t"\n%s"\n'),
    ],
)
def test_reading_may_stop_at_any_character(name, start, row, tmp_path, monkeypatch):
    row %= "padding" * 20
    (tmp_path / name).write_text(start + row * 20, "utf-8")
    monkeypatch.setattr(files, "_READ_PER_KEPT", 1)
    monkeypatch.setattr(files, "MOST_CHARACTERS", 0)
    for most in range(len(start) + 2 * len(row), len(start) + 3 * len(row)):
        assert read_documents(tmp_path / name, most) in (["🦜"] * 2, ["🦜"] * 3)


def test_a_record_past_the_limit(read, tmp_path):
    most = files.MOST_CHARACTERS
    assert read({"text": "a" * (most + 9)}) == ["a" * most]
    with pytest.raises(EdgellmError, match=r"Line 1 .*over 4,194,304 characters"):
        read({"prompt": "a" * most})
    with pytest.raises(EdgellmError, match="first 16,777,216 characters"):
        read({"text": "a" * 4 * most})


def test_only_the_start_of_a_huge_file_is_read(tmp_path):
    path, text = tmp_path / "a.json", "word " * 1000
    path.write_text('{"data": [' + f'{{"text": "{text}"}},' * 4000)
    os.truncate(path, 50 << 30)  # sparse, and no longer text
    tracemalloc.start()
    documents = read_documents(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    path.unlink()
    assert documents[:-1] == [text] * (files.MOST_CHARACTERS // len(text)) and peak < 100e6
