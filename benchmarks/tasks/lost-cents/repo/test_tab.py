from tab.adjustments import refund
from tab.bills import charge


def test_charge_and_refund():
    balances = {}
    charge(balances, 100, ["a", "b"])
    refund(balances, 20, ["a", "b"])
    assert balances == {"a": 40, "b": 40}
