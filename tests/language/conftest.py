import pytest

pytest.register_assert_rewrite("tests.language.checks")


@pytest.fixture(autouse=True, scope="module")
def small_tiles():
    """Tiles of 4 rows, which may grow to 6 for a whole rollout, so that most rollouts here span several."""
    from lossdsl import head
    from tests.language.helpers import WORDS

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(head._TILE_ROWS, "cpu", 4)
        patch.setitem(head._MAX_TILE_LOGITS, "cpu", 6 * len(WORDS))
        patch.setattr(head, "_STRIP_LOGITS", 3 * len(WORDS))
        yield
