"""Draw the README's chart from the first table of the race in docs/performance.md."""

import io
import re
from pathlib import Path

import matplotlib.pyplot as plt

from vllm_cann.files import write_atomically

DOCS = Path(__file__).parents[1] / "docs"
ROW = r"^\| `?([\w-]+)`? (single|batch|prefill) \|" + r" ([\d.]+) \|" * 4 + r" \**([\d.]+)"
TITLES = {"single": "One stream", "batch": "Batch of 16", "prefill": "Long prompt"}
COLOURS = {  # in the order of the table's columns
    "vllm-cann": "#c7222a",
    "llama.cpp": "#3f4a52",
    "vLLM CPU, unquantized": "#c3c9ce",
    "OpenVINO": "#7f8b94",
}
BAR_WIDTH = 0.21


def main() -> None:
    rows = re.findall(ROW, (DOCS / "performance.md").read_text(), re.MULTILINE)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "race", "font.family": "sans-serif"}
    figure, panels = plt.subplots(1, len(TITLES), figsize=(9, 2.8), layout="constrained")
    for panel, (workload, title) in zip(panels, TITLES.items(), strict=True):
        widths, _, *rates, ratios = zip(*(row for row in rows if row[1] == workload), strict=True)
        for number, (name, colour) in enumerate(COLOURS.items()):
            places = [place + (number - 1.5) * BAR_WIDTH for place in range(len(widths))]
            panel.bar(places, [*map(float, rates[number])], BAR_WIDTH, color=colour, label=name)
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
