import pytest
from settings import load


def test_the_environment_wins():
    settings = load({"server": {"port": 1, "host": "h"}}, {"APP_SERVER_PORT": "80", "HOME": "/"})
    assert settings["server"] == {"host": "h", "port": 80, "keep_alive": True}


def test_false_values_and_names_with_underscores():
    given = {"APP_SERVER_KEEP_ALIVE": "False", "APP_JOB_QUEUE_RETRIES": "0", "APP_SERVER_HOST": ""}
    settings = load({}, given)
    assert settings["server"]["keep_alive"] is False
    assert (settings["job_queue"]["retries"], settings["server"]["host"]) == (0, "")


def test_calls_are_independent():
    load({"server": {"port": 1}}, {"APP_JOB_QUEUE_RETRIES": "9"})["server"]["host"] = "changed"
    assert load({}) == {
        "server": {"host": "localhost", "port": 8000, "keep_alive": True},
        "job_queue": {"retries": 3},
    }


@pytest.mark.parametrize("name", ["APP_SERVER_PORT", "APP_SERVER_KEEP_ALIVE", "APP_SERVER_COLOUR"])
def test_refused(name):
    with pytest.raises(ValueError, match=name):
        load({}, {name: "maybe"})
