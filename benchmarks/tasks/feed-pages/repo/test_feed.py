from feed import Feed


def test_newest_first():
    feed = Feed()
    old, new = feed.add(1, "old"), feed.add(2, "new")
    assert feed.all() == [new, old]
