"""A pytest plugin that fails any test in which the stand-in card has seen a race or a misuse."""

import pytest

from tests.runtimes.cuda.support import mistakes


@pytest.fixture(autouse=True)
def _no_mistakes_on_the_card(request):
    before = mistakes()
    yield
    races_on_purpose = "full_card" in request.fixturenames  # those tests write to a tensor under its copy
    assert races_on_purpose or mistakes() == before, "the captured stderr says what the stand-in card has seen"
