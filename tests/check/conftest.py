import pytest

from tests.check.checker import Checker


@pytest.fixture(scope="package")
def check(tmp_path_factory):
    checker = Checker(tmp_path_factory.mktemp("models"))
    yield checker
    checker.close()
