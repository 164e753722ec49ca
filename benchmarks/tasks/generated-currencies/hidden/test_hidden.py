import subprocess
import sys

SHOWN = {
    (1200, "JPY"): "1200 JPY",
    (-7, "JPY"): "-7 JPY",
    (1005, "KWD"): "1.005 KWD",
    (-5, "EUR"): "-0.05 EUR",
    (1205, "USD"): "12.05 USD",
}


def shown():
    code = f"import money\nfor pair in {list(SHOWN)}: print(money.show(*pair))"
    return subprocess.check_output([sys.executable, "-B", "-c", code], text=True).splitlines()


def test_before_and_after_a_release():
    assert shown() == list(SHOWN.values())
    subprocess.run([sys.executable, "tools/tables.py"], check=True)
    assert shown() == list(SHOWN.values())
