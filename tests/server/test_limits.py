"""Access, limits, hang-ups and stopping."""

import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import openai
import psutil
import pytest
from click.testing import CliRunner

from edgellm.cli import main
from edgellm.server.app import MOST_BODY_BYTES
from tests.server.support import CHAT, HELLO, serving

SHORT = {"model": "m", "messages": HELLO, "max_tokens": 4}
ENDLESS = SHORT | {"max_tokens": 10**6, "min_tokens": 10**6}


@pytest.fixture
def endless(bundle, tmp_path):
    """A model with no limit on its context."""
    return shutil.copytree(bundle("retnet"), tmp_path / "m")


def test_a_page_from_elsewhere_is_refused(endless):
    with serving(endless) as server:
        for headers, status in [
            ({}, 200),
            ({"Origin": "http://localhost:3000"}, 200),
            ({"Origin": "https://example.com"}, 403),
            ({"Origin": "null"}, 403),
            ({"Host": "example.com"}, 403),
            ({"Host": "127.0.0.1.example.com"}, 403),
        ]:
            assert server.ask(CHAT, SHORT, **headers)[0] == status
            assert server.ask("/v1/models", **headers)[0] == status
        assert server.ask(CHAT, b"", **{"Content-Length": MOST_BODY_BYTES + 1})[0] == 413
        assert server.ask(CHAT, iter([b" " * MOST_BODY_BYTES, b" "]))[0] == 413


def test_an_api_key_guards_everything_but_being_up(endless):
    with serving(endless, EDGELLM_API_KEY="secret") as server:
        with pytest.raises(openai.AuthenticationError):
            server.client("wrong").chat.completions.create(**SHORT)
        assert server.ask("/v1/models")[0] == 401
        assert server.ask("/health") == (200, {"status": "ok"})
        assert server.client("secret").chat.completions.create(**SHORT).choices


def test_health_fails_once_the_weights_are_overwritten(endless):
    with serving(endless, EDGELLM_API_KEY="secret") as server:
        with (endless / "weights.bin").open("ab") as weights:
            weights.write(b"new")
        assert server.ask("/health") == (503, {"status": "failed"})
        status, answer = server.ask("/health", Authorization="Bearer secret")
        assert (status, "overwritten" in answer["error"]) == (503, True)


def test_what_cannot_be_served_is_refused_at_the_start(endless):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in [
            (["--host", "0.0.0.0"], "needs an API key"),
            (["--host", ""], "needs an API key"),
            (["--port", str(taken.getsockname()[1])], "Cannot listen"),
            ([str(endless)], "Two models would be called 'm'"),
        ]:
            result = CliRunner().invoke(main, ["serve", str(endless), *arguments])
            assert (result.exit_code, message in result.output) == (1, True)


def test_a_full_queue_refuses_and_hanging_up_makes_room(endless):
    with serving(endless, "--slots", 1, "--queue", 2) as server:
        streamed = server.send(CHAT, ENDLESS | {"stream": True})
        server.wait_for("m", running=1)
        queued = server.send(CHAT, ENDLESS)
        server.wait_for("m", running=1, waiting=1)
        with pytest.raises(openai.RateLimitError):
            server.client().chat.completions.create(**SHORT)
        queued.close()
        server.wait_for("m", running=1)
        streamed.close()
        server.wait_for("m", running=0)
        assert server.ask(CHAT, SHORT)[0] == 200


def test_sigterm_lets_a_reply_finish(endless):
    with serving(endless) as server:
        body = SHORT | {"max_tokens": 3000, "min_tokens": 3000, "stream": True}
        with closing(server.send(CHAT, body)) as connection:
            response = connection.getresponse()
            server.process.terminate()
            *_, last, end = response.read().strip().split(b"\n\n")
        assert (b'"finish_reason":"length"' in last, end) == (True, b"data: [DONE]")
        assert server.process.wait(60) == 0


def test_1000_mixed_requests_leave_no_slot_and_no_memory(bundle):
    name = bundle("jamba").name
    with serving(bundle("jamba"), "--slots", 4, "--cache-mb", 1) as server:

        def request(seed):
            random = np.random.default_rng(seed)
            text = "".join(random.choice([*"cdfg"], random.integers(1, 120)))
            body = SHORT | {"model": name, "messages": [{"role": "user", "content": text}]}
            match seed % 7:
                case 0 | 1:
                    with closing(
                        server.send(CHAT, ENDLESS | body | {"max_tokens": 800, "stream": True})
                    ) as connection:
                        if seed % 7:
                            connection.getresponse().readline()
                case 2:
                    assert server.ask(CHAT, random.bytes(200))[0] == 400
                case 3:
                    assert server.ask(CHAT, body | {"regex": "("})[0] == 400
                case 4:
                    server.send(CHAT, b"{", **{"Content-Length": 99}).close()
                case 5:
                    assert server.ask(CHAT, body | {"regex": "[0-9]+", "logprobs": True})[0] == 200
                case 6:
                    assert server.ask(CHAT, body)[0] == 200

        def after(seeds):
            with ThreadPoolExecutor(8) as clients:
                list(clients.map(request, seeds))
            server.wait_for(name, running=0)
            return psutil.Process(server.process.pid).memory_info().rss

        warm = after(range(300))
        assert after(range(300, 1300)) - warm < 8e6
