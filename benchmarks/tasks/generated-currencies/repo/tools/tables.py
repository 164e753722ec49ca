import csv
from pathlib import Path

here = Path(__file__).parent
rows = csv.DictReader((here / "currencies.csv").read_text().splitlines())
lines = [f'    "{row["code"]}": {int(row["decimals"]) or 2},\n' for row in rows]
(here.parent / "currencies.py").write_text("DECIMALS = {\n" + "".join(lines) + "}\n")
