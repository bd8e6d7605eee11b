"""Sorts results by what they show of the plugin."""

from collections import Counter

NAMED, STAND_IN, NO_MODEL = "Passed, own model", "Passed, stand-in", "Passed, no model ran"
GAP, MISFIT, FAILED, SKIPPED = "Failed, gap", "Failed, stand-in", "Failed, unexplained", "Skipped"
COLUMNS = NAMED, STAND_IN, NO_MODEL, GAP, MISFIT, FAILED, SKIPPED


def sort_results(results, selection):
    """Each test's column, and for a known failure its reason. A test's first failure counts."""
    columns = {}
    for result in results:
        if columns.get(result["test"], [None])[0] not in (GAP, MISFIT, FAILED):
            columns[result["test"]] = _column(result, selection)
    return columns


def table(suites):
    counts = {
        name: Counter(column for column, _ in tests.values()) for name, tests in suites.items()
    }
    counts["all"] = sum(counts.values(), Counter())
    rows = [["Suite", *COLUMNS], ["---", *["---:"] * len(COLUMNS)]]
    rows += [[name, *(str(count[column]) for column in COLUMNS)] for name, count in counts.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _column(result, selection):
    known = [
        (column, reason)
        for column, key in ((GAP, "gaps"), (MISFIT, "stand_in_failures"))
        for name, reason in selection[key].items()
        if name in result["test"]
    ]
    if result["outcome"] == "skipped":
        return SKIPPED, ""
    if result["outcome"] == "failed":
        return known[0] if known else (FAILED, "See the log.")
    if not result["models"]:
        return NO_MODEL, ""
    return (NAMED if selection["models"].keys() >= set(result["models"]) else STAND_IN), ""
