"""Types for the commands' flags."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T", int, float)


def number(kind: Callable[[str], T], least: T, most: T, what: str) -> Callable[[str], T]:
    def parse(text: str) -> T:
        try:
            if least <= (value := kind(text)) <= most:
                return value
        except ValueError:
            pass
        raise ArgumentTypeError(f"{text} is not {what} from {least} to {most}")

    return parse


port = number(int, 1, 65535, "a port")
seconds = number(float, 0.001, 999999, "a number of seconds")
whole_seconds = number(int, 1, 999999, "a whole number of seconds")
