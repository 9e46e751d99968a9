"""Answer a question from a folder of text files, and cite the passages that it rests on.

    python examples/ask_folder.py FOLDER "QUESTION" EMBEDDER RERANKER CHAT_MODEL

The last three are bundles. docs/encoders.md shows how to export them.
"""

import sys
import textwrap
from pathlib import Path

import numpy as np

import edgellm

PASSAGE_CHARACTERS = 600
CANDIDATES, SOURCES = 20, 3


def passages_in(folder: Path) -> list[tuple[str, str]]:
    """Each with the name of its file."""
    files = sorted(path for path in folder.rglob("*") if path.suffix in {".txt", ".md"})
    return [
        (str(path.relative_to(folder)), passage)
        for path in files
        for paragraph in path.read_text("utf-8-sig").split("\n\n")
        for passage in textwrap.wrap(paragraph, PASSAGE_CHARACTERS)
    ]


def main(folder: str, question: str, *bundles: str) -> None:
    embedder, reranker, writer = map(edgellm.load, bundles)
    passages = passages_in(Path(folder))
    if not passages:
        sys.exit(f"{folder} has no .txt or .md file with text in it.")

    vectors = embedder.embed([question, *(text for _, text in passages)], truncate=True)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    near = [passages[i] for i in np.argsort(-vectors[1:] @ vectors[0])[:CANDIDATES]]
    scores = reranker.rerank(question, [text for _, text in near], truncate=True)
    sources = [near[i] for i in np.argsort(-scores)[:SOURCES]]

    notes = "\n\n".join(text for _, text in reversed(sources))  # the best is nearest the question
    prompt = f"{notes}\n\nFrom the text above, answer in one sentence: {question}"
    for piece in writer.chat([{"role": "user", "content": prompt}], max_tokens=100, temperature=0):
        print(piece, end="", flush=True)
    print("\n\nSources:")
    for number, (name, text) in enumerate(sources, 1):
        print(f"[{number}] {name}: {textwrap.shorten(text, 80)}")


if __name__ == "__main__":
    if len(sys.argv) != 6:
        sys.exit(__doc__)
    main(*sys.argv[1:])
