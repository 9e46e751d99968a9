"""A drift report as one HTML page that needs no network and no script."""

import math
from pathlib import Path

import jinja2

from edgellm.analysis.drift.examples import GREEDY_TOKENS
from edgellm.analysis.drift.report import CAUSES, Drift


def _axis(largest: float) -> list[float]:
    """Round ticks from zero to at least `largest`."""
    largest = max(largest, 1e-30)
    unit = 10 ** math.floor(math.log10(largest / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if 4.001 * unit * factor >= largest)
    return [step * tick for tick in range(math.ceil(largest / step) + 1)]


def _model_order(part: str) -> float:
    return {"embedding": -1, "head": math.inf}.get(part) or int(part.split()[1])


def render(drift: Drift) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["short"] = "{:.3g}".format
    source = Path(__file__).with_name("page.html.jinja").read_text("utf-8")
    return environment.from_string(source).render(
        drift=drift,
        axis=_axis,
        causes=CAUSES,
        parts=sorted(drift.blame, key=lambda entry: _model_order(entry.part)),
        greedy_tokens=GREEDY_TOKENS,
    )
