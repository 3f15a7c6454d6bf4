"""Draws the races on the benchmarks page as a bar chart. It reads the figures from that page."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"
TITLE = r"^\*\*(.*)\.\*\*\n\n(?:\|.*\n)*?"
OUR_ROW = r"\| spectp \|.*\| ([\d.]+) \(([\d.]+) to ([\d.]+)\) x ([^;|]*)"
LONGEST_BAR = 2.0  # a longer one is cut off there, and keeps its label


def draw():
    races = re.findall(TITLE + OUR_ROW, (DOCS / "benchmarks.md").read_text(), re.MULTILINE)
    figure = Figure(figsize=(10, 1 + 0.38 * len(races)), layout="constrained")
    axes = figure.subplots()
    for title, *figures, peer in races:
        ratio, least, most = (min(float(one), LONGEST_BAR) for one in figures)
        color, spread = "#4c8ac9" if ratio >= 1 else "#e08a3c", [[ratio - least], [most - ratio]]
        axes.barh(title, ratio, color=color, xerr=spread, ecolor="#555")
        axes.text(LONGEST_BAR + 0.04, title, f"{figures[0]} x {peer.strip()}", va="center")
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlim=(0, LONGEST_BAR), xlabel="speed of spectp / speed of the peer (median and range)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "spectp"}):
        figure.savefig(DOCS / "races.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw()
