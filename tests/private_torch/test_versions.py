import pytest

from njt._torch import versions


@pytest.mark.parametrize(
    "text", ["2.13.0", "2.13.0+cu130", "2.13.0a0+git1f2e3d", "2.13.0.dev20260101", "2.13.0rc1"]
)
def test_only_the_release_counts(text):
    assert versions.parse_version(text) == (2, 13, 0)
