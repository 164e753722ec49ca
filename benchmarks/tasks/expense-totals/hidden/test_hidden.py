import subprocess
import sys

import pytest


@pytest.fixture
def totals(tmp_path):
    def run(text):
        file = tmp_path / "expenses.csv"
        if text is not None:
            file.write_bytes(text.encode())
        return subprocess.run(
            [sys.executable, "totals.py", file], capture_output=True, text=True, check=False
        )

    return run


def test_a_spreadsheet_export(totals):
    text = '\ufeffamount,note,category\r\n2,x,"b, c"\r\n1.5,,a\r\n0.5,,a\r\n-0.05,,z\r\n10,,y\r\n'
    assert totals(text).stdout == "y: 10.00\na: 2.00\nb, c: 2.00\nz: -0.05\n"


def test_exact(totals):
    text = "category,amount\na,90071992547409931.01\na,0.01\n"
    assert totals(text).stdout == "a: 90071992547409931.02\n"


@pytest.mark.parametrize("amount", ["ten", "NaN"])
def test_bad_amount(totals, amount):
    done = totals(f"category,amount\na,1\nb,{amount}\n")
    assert (done.returncode, done.stdout) == (2, "")
    assert "line 3" in done.stderr


@pytest.mark.parametrize("text", [None, "category,price\n"])
def test_missing(totals, text):
    done = totals(text)
    assert done.returncode == 2 and done.stderr and "Traceback" not in done.stderr
