import re

UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def parse(text):
    found = re.fullmatch(" *" + "".join(f"(?:([0-9]+){unit} *)?" for unit in UNITS), text)
    if not found or not any(found.groups()):
        raise ValueError(f"not a duration: {text!r}")
    return sum(int(n) * size for n, size in zip(found.groups("0"), UNITS.values()))


def show(seconds):
    if seconds < 0:
        raise ValueError("a duration cannot be negative")
    text = ""
    for unit, size in UNITS.items():
        count, seconds = divmod(seconds, size)
        text += f"{count}{unit}" if count else ""
    return text or "0s"
