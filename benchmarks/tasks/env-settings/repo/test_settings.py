from settings import load


def test_the_file_overrides_the_defaults():
    assert load({"server": {"port": 9000}})["server"]["port"] == 9000
