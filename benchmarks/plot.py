"""Size against KL for each model's saved results. This runs in the peers' environment."""

import json
import sys
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

_COLOURS = {"edgellm": "#0072b2", "llama.cpp": "#d55e00"}


def plot(output: str, *results: str) -> None:
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "edgellm", "font.size": 9})
    figure = Figure((3.7 * len(results), 3.6), layout="constrained")
    for axes, path in zip(figure.subplots(1, len(results), squeeze=False)[0], results, strict=True):
        saved = json.loads(Path(path).read_bytes())
        for engine, colour in _COLOURS.items():
            points = sorted(point[1:] for point in saved["points"] if point[0] == engine)
            sizes, divergences, _ = zip(*points, strict=True)
            axes.plot(sizes, divergences, "o-", color=colour, label=engine, markersize=4)
            for size, kl, name in points:
                axes.annotate(
                    name, (size, kl), (4, 3), textcoords="offset points", color=colour, size=7
                )
        axes.set(title=saved["model"], xlabel="Size, MB", ylabel="Mean KL, nats")
        axes.margins(0.18)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.25)
    figure.axes[0].legend(loc="lower left")
    figure.savefig(output, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    plot(*sys.argv[1:])
