import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection

import openai

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "the"}]


@dataclass
class Server:
    process: subprocess.Popen
    port: int

    def client(self, key="none"):
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=120)

    def send(self, path, body=None, **headers):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def ask(self, path, body=None, **headers):
        with closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def wait_for(self, name, running, waiting=0):
        for _ in range(3000):
            load = self.ask("/health")[1]["models"][name]
            if (load["running"], load["waiting"]) == (running, waiting):
                return
            time.sleep(0.01)
        raise AssertionError(load)


@contextmanager
def serving(*arguments, **environment):
    command = [sys.executable, "-m", "edgellm", "serve", *arguments, "--port", 0, "--threads", 1]
    with subprocess.Popen(
        list(map(str, command)), stderr=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Serving"), line + process.stderr.read()
            yield Server(process, int(re.search(r":(\d+)/v1", line)[1]))
            process.terminate()
            assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
        finally:
            process.kill()
