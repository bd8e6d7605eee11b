"""Few combinations of options, among which every two values meet."""

from itertools import combinations, product


def pairs_of(row):
    return set(combinations(row.items(), 2))


def pairwise(factors, is_possible, cost):
    """Greedily. Of the rows that add most, the one of least `cost`."""
    rows = (dict(zip(factors, values, strict=True)) for values in product(*factors.values()))
    rows = sorted(filter(is_possible, rows), key=cost)
    bits = {}
    masks = [sum(1 << bits.setdefault(pair, len(bits)) for pair in pairs_of(row)) for row in rows]
    missing, chosen = 2 ** len(bits) - 1, []
    while missing:
        gains = [(mask & missing).bit_count() for mask in masks]
        best = gains.index(max(gains))
        missing &= ~masks[best]
        chosen.append(rows[best])
    return chosen
