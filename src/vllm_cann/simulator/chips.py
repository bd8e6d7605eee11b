"""The chips that the simulator models, by name.

The simulator does not read the capabilities in `hardware/chips.py`, which the back end uses. A
wrong entry there would otherwise satisfy both sides.
"""

from typing import NamedTuple

from vllm_cann.hardware import Chip
from vllm_cann.simulator.errors import Source, require


class SupportedChips(NamedTuple):
    """The chips that have an operator, and the source of that fact."""

    names: tuple[str, ...]
    limit: str  # the error message on any other chip
    source: Source = Source.DOCS

    def known_from(self, source: Source) -> "SupportedChips":
        return self._replace(source=source)

    def check(self, chip: Chip) -> None:
        require(chip.name in self.names, self.limit, self.source)


A2_A3 = SupportedChips(("a2", "a3"), "only the A2 and A3 have this operator")
ONLY_310P = SupportedChips(("310p",), "only the 310P has this operator", Source.WHEEL)
MODELLED_ON_310P = SupportedChips(("310p",), "modelled on the 310P only", Source.PRACTICE)
A2_A3_310P = SupportedChips(("a2", "a3", "310p"), "modelled on the A2, the A3 and the 310P only")
