"""Beam search, with the results of transformers'."""

import copy
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from edgellm.runtime.engine import Logits
from edgellm.runtime.sampling.logits_processors import LogitsProcessor, logits_processors, processed
from edgellm.runtime.sampling.request import Request
from edgellm.runtime.sampling.sampler import log_softmax
from edgellm.runtime.sampling.selector import Token
from edgellm.runtime.slots import Chunk, Slots


@dataclass(frozen=True)
class _Beam:
    ids: list[int]  # after the prompt
    score: float
    slot: int  # which holds all but the last id
    processors: list[LogitsProcessor]


def search(
    slots: Slots, request: Request, on_step: Callable[[int], object]
) -> Generator[Token, None, None]:
    """Yields each token once every beam that could still win has it, and then the winner's rest."""
    prompt, checkpoint = request.prompt, request.checkpoint
    width = request.params.num_beams
    slots.make_room(0, 0, len(prompt))
    logits = slots.feed(0, 0, prompt, on_step)[None]
    running = [_Beam([], 0.0, 0, logits_processors(request, logits.shape[1]))]
    finished: list[_Beam] = []
    yielded = 0
    for length in range(1, request.params.max_tokens + 1):
        candidates, running = _candidates(running, logits, request), []
        for rank, beam in enumerate(candidates):
            if beam.ids[-1] not in checkpoint.stop_ids and length < request.params.max_tokens:
                running.append(beam)
            elif rank < width:
                score = beam.score / length**checkpoint.length_penalty
                finished.append(_Beam(beam.ids, score, -1, []))
        running = running[:width]
        finished = sorted(finished, key=lambda beam: -beam.score)[:width]
        if not running or (len(finished) == width and _settled(running[0], finished[-1], request)):
            break
        columns = zip(*(beam.ids[yielded:] for beam in running + finished[:1]), strict=False)
        agreed = [column[0] for column in takewhile(lambda ids: len(set(ids)) == 1, columns)]
        yield from map(Token, agreed)
        yielded += len(agreed)
        on_step(0)
        start = len(prompt) + length - 1
        running = _in_separate_slots(slots, running, start, width)
        logits = slots.run([Chunk(beam.slot, start, beam.ids[-1:], start + 1) for beam in running])
    yield from map(Token, finished[0].ids[yielded:] if finished else [])


def _candidates(running: list[_Beam], logits: Logits, request: Request) -> list[_Beam]:
    """The best continuations, first. There are enough to fill the beams even if some stop."""
    scores = log_softmax(logits)
    for row, beam in enumerate(running):
        logprobs = processed(beam.processors, request.prompt + beam.ids, scores[row])
        if request.checkpoint.renormalize_logits and logprobs.max() > -np.inf:
            logprobs = log_softmax(logprobs)
        scores[row] = logprobs + np.float32(beam.score)
    flat = scores.ravel()
    count = min(len(flat), max(2, 1 + len(request.checkpoint.stop_ids)) * request.params.num_beams)
    best = sorted(np.argpartition(flat, -count)[-count:].tolist(), key=lambda at: (-flat[at], at))
    parents = ((running[at // scores.shape[1]], at) for at in best if flat[at] > -np.inf)
    return [
        _Beam([*beam.ids, at % scores.shape[1]], float(flat[at]), beam.slot, beam.processors)
        for beam, at in parents
    ]


def _settled(best_running: _Beam, worst_finished: _Beam, request: Request) -> bool:
    stopping, penalty = request.checkpoint.early_stopping, request.checkpoint.length_penalty
    may_grow = stopping == "never" and penalty > 0
    length = request.params.max_tokens if may_grow else len(best_running.ids)
    return stopping is True or best_running.score / length**penalty <= worst_finished.score


def _in_separate_slots(slots: Slots, beams: list[_Beam], length: int, width: int) -> list[_Beam]:
    """A parent's first child keeps its slot and logits processors, and the others get copies."""
    free = sorted(set(range(width)) - {beam.slot for beam in beams})
    placed: list[_Beam] = []
    for beam in beams:
        slot = free.pop() if any(other.slot == beam.slot for other in placed) else beam.slot
        slots.make_room(slot, length * (slot == beam.slot), length + 1)
        if slot != beam.slot:
            slots.restore(slot, slots.snapshot(beam.slot, length))
            beam = replace(beam, slot=slot, processors=list(map(copy.copy, beam.processors)))
        placed.append(beam)
    return placed
