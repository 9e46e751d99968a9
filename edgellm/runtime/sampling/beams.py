"""Beam search, with the results of transformers'."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from edgellm.runtime.cache.slots import Chunk, Slots
from edgellm.runtime.engine import Logits
from edgellm.runtime.sampling.logits_processors import LogitsProcessor
from edgellm.runtime.sampling.options import Rules
from edgellm.runtime.sampling.sampler import log_softmax
from edgellm.runtime.sampling.selector import Token


@dataclass(frozen=True)
class _Beam:
    ids: list[int]  # after the prompt
    score: float
    slot: int  # which holds all but the last id


def search(
    slots: Slots, prompt: list[int], rules: Rules, on_step: Callable[[int], object]
) -> Generator[Token, None, None]:
    """Yields each token once every beam that could still win has it, and then the winner's rest."""
    settings, given = rules.settings, 0
    width = settings.num_beams
    running, finished = [_Beam([], 0.0, 0)], list[_Beam]()
    slots.make_room(0, 0, len(prompt))
    logits = slots.feed(0, 0, prompt, on_step)[None]
    processors = {0: LogitsProcessor(rules, prompt, logits.shape[1])}  # by slot
    for length in range(1, rules.new_tokens + 1):
        candidates, running = _candidates(running, logits, processors, rules), []
        for rank, beam in enumerate(candidates):
            if beam.ids[-1] not in settings.stop_ids and length < rules.new_tokens:
                running.append(beam)
            elif rank < width:
                finished.append(_Beam(beam.ids, beam.score / length**settings.length_penalty, -1))
        running, finished = running[:width], sorted(finished, key=lambda b: -b.score)[:width]
        if not running or (len(finished) == width and _settled(running[0], finished[-1], rules)):
            break
        columns = zip(*(beam.ids[given:] for beam in running + finished[:1]), strict=False)
        agreed = [column[0] for column in takewhile(lambda ids: len(set(ids)) == 1, columns)]
        yield from map(Token, agreed)
        on_step(0)
        given, start = given + len(agreed), len(prompt) + length - 1
        running = _in_separate_slots(slots, processors, running, start, width)
        for beam in running:
            processors[beam.slot].append(beam.ids[-1])
        logits = slots.run([Chunk(beam.slot, start, beam.ids[-1:], start + 1) for beam in running])
    yield from map(Token, finished[0].ids[given:] if finished else [])


def _candidates(
    running: list[_Beam], logits: Logits, processors: dict[int, LogitsProcessor], rules: Rules
) -> list[_Beam]:
    """The best continuations, first. There are enough to fill the beams even if some stop."""
    settings = rules.settings
    scores = log_softmax(logits)
    for row, beam in enumerate(running):
        processed = processors[beam.slot](scores[row])
        if settings.renormalize_logits and processed.max() > -np.inf:
            processed = log_softmax(processed)
        scores[row] = processed + np.float32(beam.score)
    flat = scores.ravel()
    count = min(len(flat), max(2, 1 + len(settings.stop_ids)) * settings.num_beams)
    best = sorted(np.argpartition(flat, -count)[-count:].tolist(), key=lambda at: (-flat[at], at))
    places = ((running[at // scores.shape[1]], at) for at in best if flat[at] > -np.inf)
    return [_Beam([*b.ids, at % scores.shape[1]], float(flat[at]), b.slot) for b, at in places]


def _settled(best_running: _Beam, worst_finished: _Beam, rules: Rules) -> bool:
    stopping, penalty = rules.settings.early_stopping, rules.settings.length_penalty
    length = rules.new_tokens if stopping == "never" and penalty > 0 else len(best_running.ids)
    return stopping is True or best_running.score / length**penalty <= worst_finished.score


def _in_separate_slots(
    slots: Slots,
    processors: dict[int, LogitsProcessor],
    beams: list[_Beam],
    length: int,
    width: int,
) -> list[_Beam]:
    """A parent's first child keeps its slot, and the others get copies."""
    free, placed = sorted(set(range(width)) - {beam.slot for beam in beams}), list[_Beam]()
    for beam in beams:
        slot = free.pop() if any(other.slot == beam.slot for other in placed) else beam.slot
        slots.make_room(slot, length * (slot == beam.slot), length + 1)
        if slot != beam.slot:
            slots.restore(slot, slots.snapshot(beam.slot, length))
            processors[slot] = processors[beam.slot].fork()
        placed.append(_Beam(beam.ids, beam.score, slot))
    return placed
