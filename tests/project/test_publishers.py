"""Only a root's writer knows how its store publishes steps, and only its publishers look at the lock."""

import re

import pytest

from tests.support.paths import REPO

SOURCE = REPO / "mindformers_ckpt"


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (r"\.renames\b", {"writer"}),
        (
            r"confirm_lock\b",
            {"writer", "publisher", "publish_marker", "publish_rename", "fenced_change", "locked_upload"},
        ),
    ],
)
def test_what_only_the_writer_and_its_publishers_know(pattern, allowed):
    users = {path for path in SOURCE.rglob("*.py") if re.search(pattern, path.read_text())}
    assert users == {SOURCE / "root" / f"{name}.py" for name in allowed}
