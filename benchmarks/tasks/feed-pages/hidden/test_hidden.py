import pytest
from feed import Feed


def filled():
    feed = Feed()
    for minute in (5, 9, 5, 5, 10, 1, 9, 5, 5, 5, 5, 5):
        feed.add(minute, "text")
    return feed


@pytest.mark.parametrize("size", [1, 2, 5, 12, 13])
def test_every_post_once(size):
    feed = filled()
    seen, cursor = feed.page(size)
    while cursor is not None:
        assert isinstance(cursor, str) and len(seen) < 12
        posts, cursor = feed.page(size, cursor)
        seen = [*seen, *posts]
    assert [post.id for post in seen] == [5, 2, 7, 1, 3, 4, 8, 9, 10, 11, 12, 6]


def test_changes_between_pages():
    feed = filled()
    before = feed.all()
    first, cursor = feed.page(4)
    feed.remove(first[-1])
    feed.remove(first[0])
    feed.add(99, "newer")
    assert list(feed.page(20, cursor)[0]) == before[4:]


@pytest.mark.parametrize("arguments", [(0,), (2, "what?")])
def test_refused(arguments):
    with pytest.raises(ValueError):
        filled().page(*arguments)
