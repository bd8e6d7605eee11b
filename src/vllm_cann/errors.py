"""The errors that users see."""


class LaunchError(Exception):
    """The launch cannot work as given. The message names the cause and what to change."""

    # Not a ValueError: pydantic would bury one inside a dump of vLLM's whole configuration.


class UnknownVariableError(LaunchError, ValueError):
    """Callers of vLLM expect a ValueError for `fail_on_environ_validation`."""
