"""Each engine behind the same few calls. An adapter imports only its own engine."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Turn(NamedTuple):
    """In seconds."""

    prefill: float
    steps: list[float]


class Engine(Protocol):
    def turn(self, ids: list[int], steps: int) -> Turn:
        """Read a prompt as a new sequence, then run this many greedy decode steps."""


class _Stepped(ABC):
    """An engine that lets its caller run the decode loop."""

    @abstractmethod
    def prefill(self, ids: list[int]) -> None:
        """Start a new sequence with these tokens."""

    @abstractmethod
    def decode(self) -> None:
        """Choose the most likely token, and feed it."""

    def turn(self, ids: list[int], steps: int) -> Turn:
        started = time.perf_counter()
        self.prefill(ids)
        ends = [time.perf_counter()]
        for _ in range(steps):
            self.decode()
            ends.append(time.perf_counter())
        return Turn(ends[0] - started, [end - start for start, end in pairwise(ends)])


class Edgellm(_Stepped):
    def __init__(self, path: str, threads: int, context: int) -> None:
        import edgellm

        self._model = edgellm.load(path, threads=threads)

    def prefill(self, ids: list[int]) -> None:
        self._sequence = self._model.start()
        self._logits = self._sequence.feed(ids)

    def decode(self) -> None:
        self._logits = self._sequence.feed([int(self._logits.argmax())])

    def all_logits(self, ids: list[int]) -> NDArray[np.float32]:
        return self._model.start().feed(ids, all_logits=True)


class LlamaCpp(_Stepped):
    def __init__(self, path: str, threads: int, context: int, **settings: Any) -> None:
        from llama_cpp import Llama

        self._model = Llama(
            path,
            n_ctx=context,
            n_threads=threads,
            n_threads_batch=threads,
            verbose=False,
            **settings,
        )

    def prefill(self, ids: list[int]) -> None:
        self._model.reset()
        self._model.eval(ids)

    def decode(self) -> None:
        from llama_cpp import llama_get_logits_ith

        # Read in place: the package's own sampler would add Python time to each step.
        pointer = llama_get_logits_ith(self._model.ctx, -1)
        logits = np.ctypeslib.as_array(pointer, (self._model.n_vocab(),))
        self._model.eval([int(logits.argmax())])

    def rate_together(self, prompts: list[list[int]], new_tokens: int) -> float:
        """Tokens/s for several sequences in each batch, with no server around them."""
        import llama_cpp as c

        settings = self._model.context_params
        settings.n_seq_max = len(prompts)
        context = c.llama_init_from_model(self._model.model, settings)
        batch = c.llama_batch_init(sum(map(len, prompts)), 0, 1)
        feeds, ends, started = prompts, [0] * len(prompts), time.perf_counter()
        for _ in range(new_tokens):
            rows = [(s, at, t) for s, ids in enumerate(feeds) for at, t in enumerate(ids, ends[s])]
            ends = [end + len(ids) for end, ids in zip(ends, feeds, strict=True)]
            for row, (sequence, at, token) in enumerate(rows):
                batch.token[row], batch.pos[row], batch.n_seq_id[row] = token, at, 1
                batch.seq_id[row][0], batch.logits[row] = sequence, at == ends[sequence] - 1
            batch.n_tokens = len(rows)
            if c.llama_decode(context, batch):
                raise RuntimeError("llama.cpp could not decode a batch")
            last = [c.llama_get_logits_ith(context, r) for r in range(len(rows)) if batch.logits[r]]
            shape = (self._model.n_vocab(),)
            feeds = [[int(np.ctypeslib.as_array(row, shape).argmax())] for row in last]
        seconds = time.perf_counter() - started
        c.llama_batch_free(batch)
        c.llama_free(context)
        return len(prompts) * new_tokens / seconds

    def all_logits(self, ids: list[int]) -> NDArray[np.float32]:
        self.prefill(ids)
        return self._model.scores[: len(ids)]


class Genai(_Stepped):
    def __init__(self, path: str, threads: int, context: int) -> None:
        import json

        import onnxruntime_genai as genai

        # It takes half the cores unless told otherwise.
        config = genai.Config(path)
        options = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        self._model = genai.Model(config)
        self._parameters = genai.GeneratorParams(self._model)
        # min_length keeps a stop token from ending the run early.
        self._parameters.set_search_options(max_length=context, min_length=context, do_sample=False)
        self._generator = genai.Generator(self._model, self._parameters)

    def prefill(self, ids: list[int]) -> None:
        self._generator.rewind_to(0)
        self._generator.append_tokens(ids)
        # This only picks a token. Each later call runs the model once, then picks.
        self._generator.generate_next_token()

    def decode(self) -> None:
        self._generator.generate_next_token()


class OpenVino:
    def __init__(self, path: str, threads: int, context: int, **settings: Any) -> None:
        from openvino_genai import LLMPipeline

        self._pipeline = LLMPipeline(path, "CPU", INFERENCE_NUM_THREADS=threads, **settings)

    def turn(self, ids: list[int], steps: int) -> Turn:
        """By its own clock, which leaves out what `generate` does around the model's steps."""
        from openvino import Tensor
        from openvino_genai import GenerationConfig

        # Prefill gives the first token. A new config has none of the checkpoint's penalties.
        config = GenerationConfig(max_new_tokens=steps + 1, ignore_eos=True, do_sample=False)
        metrics = self._pipeline.generate(Tensor(np.array([ids], np.int64)), config).perf_metrics
        ends = metrics.raw_metrics.m_new_token_times  # in milliseconds
        if len(ends) != steps + 1:
            raise RuntimeError(f"OpenVINO timed {len(ends)} tokens of {steps + 1}")
        return Turn(metrics.get_ttft().mean / 1e3, [(b - a) / 1e3 for a, b in pairwise(ends)])


ENGINES: dict[str, Callable[..., Any]] = {
    "edgellm": Edgellm,
    "llama.cpp": LlamaCpp,
    "onnxruntime-genai": Genai,
    "OpenVINO GenAI": OpenVino,
}
