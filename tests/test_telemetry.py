"""ONNX Runtime stores a device id under the home folder as soon as its telemetry starts."""

import os
from itertools import permutations

import pytest

from tests.support import CLI, run_python

VARIABLES = ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY")


def as_new_user(code, *arguments, **environment):
    """Only the child forgets its variables, or telemetry could start in this process."""
    names = (*VARIABLES, "DO_NOT_TRACK", "DISABLE_TELEMETRY", "XDG_CACHE_HOME", "CI")
    forget = f"import os; [os.environ.pop(name, None) for name in {names}]; "
    return run_python(forget + code, *arguments, **environment).stdout


def test_the_tests_run_without_telemetry():
    assert [os.environ[name] for name in VARIABLES] == ["1", "1"]


def test_a_command_records_nothing(bundle, tmp_path):
    as_new_user(CLI, "run", bundle(), "a", "--raw", "--max-tokens=2", HOME=str(tmp_path))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "imports", [*permutations(["edgellm", "huggingface_hub.constants as hub"])]
)
def test_the_hub_client_is_quiet_whichever_is_imported_first(imports):
    code = f"import {', '.join(imports)}; print(hub.HF_HUB_DISABLE_TELEMETRY)"
    assert as_new_user(code).strip() == "True"


def test_a_user_can_turn_it_on():
    code = f"import os, edgellm; print(*map(os.environ.get, {VARIABLES}))"
    assert run_python(code, **dict.fromkeys(VARIABLES, "0")).stdout.split() == ["0", "0"]
