import pytest
from slots import free


def test_nested_touching_and_unsorted():
    busy = [(8, 9), (1, 6), (2, 3), (6, 7)]
    assert free(busy, 0, 10) == [(0, 1), (7, 8), (9, 10)]
    assert busy == [(8, 9), (1, 6), (2, 3), (6, 7)]


def test_outside_the_window():
    assert free([(-5, 2), (20, 30), (40, 50)], 0, 10) == [(2, 10)]
    assert free([(-5, 50)], 0, 10) == []


def test_empty_intervals():
    assert free([(5, 5)], 0, 10) == [(0, 10)]
    assert free([], 3, 3) == []


def test_shortest():
    assert free([(2, 4), (7, 9)], 0, 10, shortest=3) == [(4, 7)]


def test_large_numbers():
    assert free([(1, 10**18)], 0, 10**19) == [(0, 1), (10**18, 10**19)]


@pytest.mark.parametrize("arguments", [([(50, 40)], 0, 10), ([], 10, 0)])
def test_backwards(arguments):
    with pytest.raises(ValueError):
        free(*arguments)
