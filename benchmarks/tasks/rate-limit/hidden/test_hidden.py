import pytest
from limiter import Limiter


class Clock:
    now = 0

    def __call__(self):
        return self.now


def test_the_window_slides_and_refusals_are_free():
    clock = Clock()
    limiter, allowed = Limiter(2, 10, clock), []
    for clock.now in (0, 8, 9, 10, 11, 17, 18):
        allowed.append(limiter.allow("a"))
    assert allowed == [True, True, False, True, False, False, True]


def test_retry_after_and_len():
    clock = Clock()
    limiter = Limiter(1, 10, clock)
    assert limiter.retry_after("a") == 0 and len(limiter) == 0
    assert limiter.allow("a")
    clock.now = 4
    assert limiter.allow("b")
    assert (limiter.retry_after("a"), len(limiter)) == (6, 2)
    clock.now = 10
    assert (len(limiter), limiter.retry_after("a")) == (1, 0)


@pytest.mark.parametrize("calls, seconds", [(0, 1), (1, 0)])
def test_bad_limits(calls, seconds):
    with pytest.raises(ValueError):
        Limiter(calls, seconds, Clock())
