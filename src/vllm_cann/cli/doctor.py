"""`vllm-cann doctor`."""

import argparse

SUMMARY = "find what is wrong with this host's install and variables"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    from vllm_cann.settings import Settings

    print(f"The device is {Settings.from_environment().device}.")
    return 0
