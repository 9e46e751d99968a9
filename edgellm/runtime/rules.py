"""Which tokens a generation config rules out, or forces."""

from dataclasses import dataclass

import numpy as np

from edgellm.bundle.generation import GenerationDefaults
from edgellm.runtime.engine import Logits


@dataclass(frozen=True)
class Rules:
    settings: GenerationDefaults
    prompt_tokens: int
    new_tokens: int  # at most

    def applied(self, ids: list[int], scores: Logits) -> Logits:
        """`ids` is the prompt and all that has followed it."""
        settings, written = self.settings, len(ids) - self.prompt_tokens
        forced = settings.forced_bos_token_id if len(ids) == 1 else None
        if written == self.new_tokens - 1 and settings.forced_eos_token_id is not None:
            forced = settings.forced_eos_token_id
        if forced is not None and forced < len(scores):
            only = np.full_like(scores, -np.inf)
            only[forced] = 0
            return only

        least = settings.min_new_tokens
        least = settings.min_length - self.prompt_tokens if least is None else least
        banned = [token for token in settings.stop_ids if written < least and token < len(scores)]
        if 0 < (size := settings.no_repeat_ngram_size) <= len(ids):
            runs = np.lib.stride_tricks.sliding_window_view(np.array(ids), size)
            banned += runs[(runs[:, :-1] == ids[len(ids) - size + 1 :]).all(1), -1].tolist()
        if not banned:
            return scores
        scores = scores.copy()
        scores[banned] = -np.inf
        return scores
