def encode(id):
    return str(id)


def decode(code):
    return int(code)
