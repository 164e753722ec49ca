import pytest

from durations import parse, show


@pytest.mark.parametrize(
    "text, seconds", [("1h30m", 5400), ("90m", 5400), (" 2d 3s ", 172803), ("0s", 0)]
)
def test_parse(text, seconds):
    assert parse(text) == seconds


@pytest.mark.parametrize(
    "text", ["", " ", "5", "h", "-5s", "1.5h", "30m1h", "1h1h", "1 h", "1h5", "1w", "\u0663s"]
)
def test_refused(text):
    with pytest.raises(ValueError):
        parse(text)


def test_show():
    assert [show(n) for n in (0, 59, 3600, 86401)] == ["0s", "59s", "1h", "1d1s"]
    assert all(parse(show(n)) == n for n in range(0, 200_000, 997))
    with pytest.raises(ValueError):
        show(-1)
