import pytest
from tab.adjustments import refund
from tab.bills import charge, shares


def test_odd_cents_go_to_the_first_listed():
    assert shares(101, ["c", "a", "b"]) == {"c": 34, "a": 34, "b": 33}


@pytest.mark.parametrize("cents", [1, 100, 101, 10**18 + 1])
def test_a_refund_undoes_a_charge(cents):
    balances = {}
    charge(balances, cents, ["c", "a", "b"])
    assert sum(balances.values()) == cents
    refund(balances, cents, ["c", "a", "b"])
    assert balances == {"a": 0, "b": 0, "c": 0}


@pytest.mark.parametrize("share", [charge, refund])
def test_nobody(share):
    balances = {"a": 5}
    with pytest.raises(ValueError):
        share(balances, 10, [])
    assert balances == {"a": 5}
