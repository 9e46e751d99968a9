"""What a drift measurement found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edgellm.analysis.drift.blame import Blame
    from edgellm.analysis.drift.examples import Divergence, Excerpt
    from edgellm.analysis.drift.metrics import Band

CAUSES = {
    "weights": "Weight quantization",
    "activations": "Activation quantization",
    "kv": "KV quantization",
    "export": "Export error",
}
_FIGURES = {
    "mean_kl": ("Mean KL", ".4g"),
    "p99_kl": ("99th percentile KL", ".4g"),
    "max_kl": ("Largest KL", ".4g"),
    "same_top_token": ("Same top token", ".1%"),
    "perplexity": ("Perplexity", ".3f"),
    "reference_perplexity": ("Reference's perplexity", ".3f"),
    "perplexity_ratio": ("Perplexity ratio", ".4f"),
}


@dataclass(frozen=True)
class _Compared:
    bundle: str
    precision: str
    provider: str
    reference: str


@dataclass(frozen=True)
class Drift(_Compared):
    """KL is KL(reference || bundle), in nats. The figures score each passage's second half."""

    passages: int
    tokens: int
    mean_kl: float
    p99_kl: float
    max_kl: float
    same_top_token: float
    perplexity: float
    reference_perplexity: float
    perplexity_ratio: float
    intervals: dict[str, tuple[float, float]]  # 95%, by the name of the figure
    by_position: list[Band]
    greedy: list[Divergence]  # the earliest first
    worst: list[Excerpt]
    blame: list[Blame]  # the worst first
    no_blame: str | None  # why there is none
    chats: int = 0  # how many of the passages are chats

    @property
    def passages_in_words(self) -> str:
        counts = {"chat": self.chats, "passage": self.passages - self.chats}
        return " and ".join(f"{n} {name}{'s' * (n > 1)}" for name, n in counts.items() if n)

    def summary(self) -> list[tuple[str, str, str]]:
        """Each figure's label, value and interval, as text."""
        return [
            (
                label,
                format(getattr(self, name), style),
                " to ".join(format(bound, style) for bound in self.intervals.get(name, ())),
            )
            for name, (label, style) in _FIGURES.items()
        ]

    def breaches(self, max_kl: float | None, min_same_top_token: float | None = None) -> list[str]:
        found = [] if max_kl is None else _over_kl(self.mean_kl, max_kl)
        if min_same_top_token is not None and not self.same_top_token >= min_same_top_token:
            found.append(
                f"The top token is the same for {self.same_top_token:.1%} of tokens, below the "
                f"limit of {min_same_top_token:.1%}."
            )
        if found and self.blame:
            worst = self.blame[0]
            cause = max(CAUSES, key=lambda name: getattr(worst, name))
            found.append(f"The largest part is from {worst.part} ({CAUSES[cause]}).")
        return found


@dataclass(frozen=True)
class TaskDrift(_Compared):
    """Of an encoder or an encoder-decoder."""

    task: str
    texts: int
    measure: str  # the name of the task's main metric
    agreement: float  # its value: 1 is no drift
    figures: dict[str, float]

    def breaches(self, max_kl: float | None, min_agreement: float | None = None) -> list[str]:
        found = []
        if max_kl is not None:
            if (kl := self.figures.get("mean_kl")) is None:
                return [f"A model for {self.task} has no KL. Set a least agreement instead."]
            found += _over_kl(kl, max_kl)
        if min_agreement is not None and not self.agreement >= min_agreement:
            name = self.measure.replace("_", " ")
            found += [f"The {name} is {self.agreement:.6g}, below the limit of {min_agreement:g}."]
        return found


def _over_kl(kl: float, limit: float) -> list[str]:
    return [] if kl <= limit else [f"The mean KL is {kl:.4g} nats, above the limit of {limit:g}."]
