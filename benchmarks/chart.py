"""Draw the README's chart from the first table of the race in docs/performance.md."""

import io
import re
from pathlib import Path

import matplotlib.pyplot as plt

from vllm_cann.files import write_atomically

DOCS = Path(__file__).parents[1] / "docs"
ROW = r"^\| `?([\w-]+)`? (single|batch|prefill) \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \| \**([\d.]+)"
TITLES = {"single": "One stream", "batch": "Batch of 16", "prefill": "Long prompt"}
COLOURS = {"vllm-cann": "#c7222a", "llama.cpp": "#5b6770", "vLLM CPU, unquantized": "#b4bcc2"}


def main() -> None:
    rows = re.findall(ROW, (DOCS / "performance.md").read_text(), re.MULTILINE)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "race", "font.family": "sans-serif"}
    figure, panels = plt.subplots(1, len(TITLES), figsize=(9, 2.8), layout="constrained")
    for panel, (workload, title) in zip(panels, TITLES.items(), strict=True):
        widths, _, *rates, ratios = zip(*(row for row in rows if row[1] == workload), strict=True)
        for number, (name, colour) in enumerate(COLOURS.items()):
            places = [place + (number - 1) * 0.27 for place in range(len(widths))]
            panel.bar(places, [*map(float, rates[number])], 0.27, color=colour, label=name)
        panel.bar_label(panel.containers[0], [f"{ratio}x" for ratio in ratios], padding=2)
        panel.set(title=title, xticks=range(len(widths)), xticklabels=widths)
        panel.margins(y=0.12)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Tokens a second")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(COLOURS), frameon=False)
    figure.savefig(drawing := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    write_atomically(DOCS / "race.svg", drawing.getvalue())


if __name__ == "__main__":
    main()
