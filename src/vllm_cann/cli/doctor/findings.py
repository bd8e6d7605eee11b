"""What a check reports."""

from dataclasses import dataclass
from functools import partial


@dataclass(frozen=True)
class Finding:
    severity: str  # "error" or "warning"
    subject: str  # a package, a variable or a part of the host
    problem: str
    fix: str


error = partial(Finding, "error")
warning = partial(Finding, "warning")
