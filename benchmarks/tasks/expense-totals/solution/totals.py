import csv
import sys
from collections import Counter
from fractions import Fraction


def read(path):
    cents = Counter()
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file)
        if not {"category", "amount"} <= set(rows.fieldnames or ()):
            raise ValueError("the columns category and amount are needed")
        for row in rows:
            try:
                cents[row["category"]] += int(Fraction(row["amount"]) * 100)
            except TypeError, ValueError:
                raise ValueError(f"line {rows.line_num}: the amount is not a number") from None
    return cents


if __name__ == "__main__":
    try:
        totals = read(sys.argv[1])
    except (OSError, ValueError) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    for name, total in sorted(totals.items(), key=lambda pair: (-pair[1], pair[0])):
        print(f"{name}: {'-' * (total < 0)}{abs(total) // 100}.{abs(total) % 100:02}")
