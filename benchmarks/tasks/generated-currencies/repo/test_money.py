from money import show


def test_euros():
    assert show(1205, "EUR") == "12.05 EUR"
