from links import decode, encode


def test_round_trip():
    assert decode(encode(123456789)) == 123456789
