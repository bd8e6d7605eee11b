"""The parts of `python -m tests.upstream` that its counts and its safety rest on."""

import hashlib
import io
import tarfile

import pytest

from tests.upstream import counting, source


def test_only_the_tests_of_a_package_with_the_right_hash_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "CACHE", tmp_path / "cache")
    package = tmp_path / "package.tar.gz"
    with tarfile.open(package, "w:gz") as tar:
        for name in "top/tests/test_a.py", "top/vllm/__init__.py":
            tar.addfile(tarfile.TarInfo(name))

    def fetch(sha256):
        def fill(draft):
            source.download(package.as_uri(), archive := io.BytesIO(), sha256)
            source.unpack(archive, draft)

        return source.cached("tests", sha256, fill)

    with pytest.raises(ValueError, match="has the hash"):
        fetch("0" * 64)
    assert not list(source.CACHE.iterdir())
    folder = fetch(hashlib.sha256(package.read_bytes()).hexdigest())
    assert list(folder.rglob("*.py")) == [folder / "tests" / "test_a.py"]


@pytest.mark.parametrize(
    ("test", "outcomes", "models", "column"),
    [
        ("test_a", ["passed"], ["real"], counting.NAMED),
        ("test_a", ["passed"], ["real", "alias"], counting.STAND_IN),
        ("test_a", ["passed"], [], counting.NO_MODEL),
        ("test_a", ["passed", "failed"], ["real"], counting.FAILED),  # in its teardown
        ("test_ours[1]", ["failed"], [], counting.GAP),
        ("test_ours[1]", ["passed"], ["real"], counting.NAMED),
        ("test_wording", ["failed"], ["alias"], counting.MISFIT),
    ],
)
def test_a_result_is_counted_by_what_it_shows(test, outcomes, models, column):
    selection = {"models": {"real": ["real", "alias"]}, "gaps": {"test_ours": "Why."}}
    selection["stand_in_failures"] = {"test_wording": "Why."}
    results = [{"test": test, "outcome": outcome, "models": models} for outcome in outcomes]
    assert counting.sort_results(results, selection)[test][0] == column
