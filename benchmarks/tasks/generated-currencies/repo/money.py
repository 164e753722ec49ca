from currencies import DECIMALS


def show(minor_units, code):
    whole, part = divmod(minor_units, 10 ** DECIMALS[code])
    return f"{whole}.{part:02} {code}"
