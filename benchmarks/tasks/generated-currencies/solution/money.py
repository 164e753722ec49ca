from currencies import DECIMALS


def show(minor_units, code):
    places = DECIMALS[code]
    whole, part = divmod(abs(minor_units), 10**places)
    fraction = f".{part:0{places}}" if places else ""
    return f"{'-' * (minor_units < 0)}{whole}{fraction} {code}"
