"""Writes the docs' table of models from the cases that the tests run."""

from importlib import import_module
from pathlib import Path

from tests.families.cases import CASES, DEVICES, FEATURES
from vllm_cann.files import write_atomically

PAGE = Path(__file__).parents[2] / "docs/models/README.md"
START, END = "<!-- generated: uv run python -m tests.families.table -->\n", "<!-- end -->\n"
RARE = "†"  # follows an entry that only `rare` tests cover, which CI does not run


def cell(model, device):
    cases = [case for case in CASES if case.model == model and device in case.devices]

    def entry(text, tests):
        return text + RARE * all(device in case.rare_devices for case in tests)

    if refusals := [case for case in cases if case.is_refused and not case.features]:
        return entry("**refused**", refusals)
    entries = []
    for is_refused in False, True:
        for name in FEATURES:
            if tests := [c for c in cases if c.is_refused == is_refused and name in c.features]:
                entries.append(entry(f"**no {name}**" if is_refused else name, tests))
    return ", ".join(entries)


def page():
    for file in sorted(Path(__file__).parent.glob("test_*.py")):
        import_module(f"tests.families.{file.stem}")
    rows = [["Model", "`cpu`", *map(str.upper, DEVICES[1:])], ["---"] * (1 + len(DEVICES))]
    for model in sorted({case.model for case in CASES}):
        rows.append([model, *(cell(model, device) for device in DEVICES)])
    before, _, rest = PAGE.read_text().partition(START)
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return before + START + table + END + rest.partition(END)[2]


if __name__ == "__main__":
    write_atomically(PAGE, page())
