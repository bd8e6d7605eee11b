"""Charts of each rank's load before and after balancing. Both arrays are [layers, ranks]."""

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float64]
_BAR = 28  # characters, so that a line fits 80 columns


def as_text(before: _Floats, after: _Floats, layer: int | None) -> str:
    title, axis, old, new = _series(before, after, layer)
    scale = _BAR / (max(old.max(), new.max()) or 1)
    lines = [*title, "", f"{axis:>5}  {'before':{_BAR + 7}}  after"]
    for index, pair in enumerate(zip(old, new, strict=True)):
        cells = (f"{value:6.2f} {'#' * round(value * scale):{_BAR}}" for value in pair)
        lines.append(f"{index:5}  {'  '.join(cells)}".rstrip())
    return "\n".join(lines)


def as_svg(before: _Floats, after: _Floats, layer: int | None) -> str:
    title, axis, old, new = _series(before, after, layer)
    left = 60
    width = 800
    height = 160
    step = width / len(old)
    top = max(old.max(), new.max(), 1)
    parts = [_label(left, 24 + 18 * row, line) for row, line in enumerate(title)]
    for name, values, colour, base in ("before", old, "#c55", 250), ("after", new, "#37a", 470):
        parts.append(_label(left, base - height - 10, f"{name}, by {axis}"))
        for index, value in enumerate(values):
            x = left + index * step
            tall = height * value / top
            parts.append(
                f'<rect x="{x:.1f}" y="{base - tall:.1f}" width="{step * 0.8:.1f}" '
                f'height="{tall:.1f}" fill="{colour}">'
                f"<title>{axis} {index}: {value:.2f}</title></rect>"
            )
            if index % -(-len(values) // 16) == 0:
                parts.append(_label(x + step * 0.4, base + 16, str(index), "middle"))
        for level in [1, top] if top > 1.1 else [1]:
            y = base - height * level / top
            parts.append(f'<path d="M{left} {y:.1f}h{width}" stroke="#444" stroke-dasharray="4"/>')
            parts.append(_label(left - 6, y + 4, f"{level:.2f}", "end"))
    return "\n".join(
        [
            '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 880 500" '
            'font-family="sans-serif" font-size="13">',
            '<path d="M0 0h880v500H0z" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


def _label(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def _series(
    before: _Floats, after: _Floats, layer: int | None
) -> tuple[list[str], str, _Floats, _Floats]:
    """The title, what a bar stands for, and the bars, as multiples of their layer's mean."""
    means = before.mean(axis=1)
    old, new = (totals / np.where(means, means, 1)[:, None] for totals in (before, after))
    if layer is None:
        # Not ranks summed over layers: every layer waits for its own busiest rank.
        subject = f"The busiest of {before.shape[1]} ranks in each layer, over the layer's mean"
        axis = "layer"
        old = old.max(axis=1)
        new = new.max(axis=1)
        chosen = slice(None)
    else:
        subject = f"Each rank's load in layer {layer}, over the mean of {means[layer]:.1f} tokens"
        axis = "rank"
        old = old[layer]
        new = new[layer]
        chosen = slice(layer, layer + 1)
    summary = "No tokens were counted"
    if mean := means[chosen].sum():
        was, now = (totals[chosen].max(axis=1).sum() / mean for totals in (before, after))
        summary = f"peak/mean {was:.2f} before, {now:.2f} after"
    return [subject, summary], axis, old, new
