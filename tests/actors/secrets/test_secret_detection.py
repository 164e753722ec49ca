"""Which values are secrets, in variables, files and commands, and how they are removed from text."""

import base64
import html
import json
import random
import shlex
from pathlib import PurePath
from urllib.parse import quote, quote_plus

import pytest

from shipfold.actors.secrets.credential_files import find_file_secrets
from shipfold.actors.secrets.detection import Secret, find_variable_secrets
from shipfold.actors.secrets.gate_commands import unmask_command
from shipfold.actors.secrets.redactor import Redactor, build_patterns
from shipfold.ops.runs.input_secrets import mask_gates

TOKEN = "q7Zp2Lx9Vb4Nk8Rt3Wm6Yc1H"


def create_redactor(secrets):
    return Redactor(pattern for secret in secrets for pattern in build_patterns(secret))


@pytest.mark.parametrize(
    "assignment",
    [
        "DEBUG=1",
        "NODE_ENV=test",
        "AWS_REGION=eu-central-1",
        "MODEL=claude-sonnet-4-5-20250929",
        "TOKEN_TTL=3600000",
        "CACHE_KEY=sessions",
        "PASSWORD_FILE=/run/secrets/db",
        "POSTGRES_PASSWORD=postgres",
        "API_KEY=your-api-key",
        "SECRET_KEY=not-a-real-key",
        "JWT_SECRET=test_secret",
        "REDIS_URL=redis://localhost:6379/0",
        f"STRIPE_PUBLISHABLE_KEY={TOKEN}",
    ],
)
def test_granted_configuration_is_not_secret(assignment):
    assert not list(find_variable_secrets(*assignment.split("="), is_granted=True))


@pytest.mark.parametrize(
    ("name", "template", "value"),
    [
        ("PGPASSWORD", "{}", "hunter2"),
        ("DB_PASS", "{}", "x1y"),
        ("SECRET_KEY_BASE", "{}", "long pass phrase"),
        ("STRIPE", "{}", TOKEN),
        ("DATABASE_URL", "postgres://app:{}@db/app", "p@ss'w0rd"),
        ("DATABASE_URL", "postgres://app:{}@db/app", "x1y"),
        ("JDBC_URL", "jdbc:mysql://db/app?user=app&password={}&ssl=1", "w0rd-4-app"),
        ("CONNECTION", "Server=db;Password={};Encrypt=yes", "w0rd-4-app"),
        ("SLACK_URL", "https://hooks.example.com/services/T1/{}", TOKEN),
    ],
)
def test_only_the_secret_part_of_a_variable_is_redacted(name, template, value):
    redactor = create_redactor(find_variable_secrets(name, template.format(value), is_granted=True))
    expected = f"{name}={template.format(f'[redacted:{name}]')}"
    assert redactor.redact_text(f"{name}={template.format(value)}") == expected


@pytest.mark.parametrize(
    ("name", "template"),
    [
        (".env", "DEBUG=1\r\nexport DB_PASSWORD='{}' # staging\r\n"),
        (".env", '\ufeffDB_PASSWORD = "{}"\n'),
        ("app.ini", "debug=1\rpassword={}\rmode=test\r"),
        (".npmrc", "//registry.example.com/:_authToken={}\n"),
        (".netrc", "machine example.com login app password {}\n"),
        (".pgpass", "db:5432:*:app:{}\n"),
        (".git-credentials", "https://app:{}@example.com\n"),
        ("credentials", "[default]\naws_secret_access_key = {}\n"),
        ("config.json", '{{"oauth": {{"accessToken": "{}", "scope": "all"}}}}'),
        ("database.yml", "test:\n  password: {}\n"),
        ("settings.xml", "<server><password>{}</password></server>"),
        ("settings.py", "DATABASES = {{'default': {{'USER': 'app', 'PASSWORD': '{}'}}}}\n"),
        ("settings.py", 'SECRET_KEY = os.environ.get("SECRET_KEY", "{}")\n'),
        ("config.js", 'export const database = {{ user: "app", password: "{}" }};\n'),
        ("wp-config.php", "define( 'DB_PASSWORD', '{}' );\n"),
        ("config.php", "return ['password' => '{}'];\n"),
        ("context.xml", '<Resource username="app" password="{}"/>'),
        ("master.key", "{}\n"),
        ("server.pem", f"-----BEGIN PRIVATE KEY-----\n{TOKEN * 2}\n{{}}\n-----END PRIVATE KEY-----\n"),
    ],
)
def test_secret_in_granted_file_is_redacted(name, template):
    redactor = create_redactor(find_file_secrets(PurePath(name), template.format("w0rd-4-app").encode()))
    assert redactor.redact_text("a w0rd-4-app b").startswith("a [redacted:")


@pytest.mark.parametrize(
    "command",
    [
        "PGPASSWORD=w0rd-4-app pytest",
        """export DB_PASSWORD='w0rd-4-app "\\ $x'; pytest""",
        """sh -c 'API_TOKEN="w0rd-4-app" npm test' && sh -c 'true'""",
        "DATABASE_URL=postgres://app:w0rd-4-app@db/app pytest",
        "mysql -u app -pw0rd-4-app < schema.sql",
        "mvn test -Ddb.password=w0rd-4-app",
        "seed --password w0rd-4-app",
        "curl -u app:w0rd-4-app https://example.com",
        "curl -H 'Authorization: Bearer w0rd-4-app' https://example.com",
        "npm config set //registry.example.com/:_authToken w0rd-4-app",
    ],
)
def test_masked_command_is_restored_exactly(command):
    layer = mask_gates({"gates": {"setup": [command], "serve": command}})
    assert "w0rd" not in json.dumps(layer["gates"])
    assert unmask_command(layer["gates"]["setup"][0], layer["command_secrets"]) == command
    assert mask_gates(layer) == layer


@pytest.mark.parametrize(
    "command",
    [
        'PGPASSWORD="$DB_PASSWORD" pytest -p no:cacheprovider -k test_password',
        "API_TOKEN=$(cat token) NODE_ENV=test npm test -- --passWithNoTests",
        "jest --pass-with-no-tests src",
        "pytest --no-auth tests",
        "DATABASE_URL=postgres://app:${PASSWORD}@db/app pytest",
    ],
)
def test_command_without_literal_password_is_unchanged(command):
    assert mask_gates({"gates": {"test": [command]}}) == {"gates": {"test": [command]}}


@pytest.mark.parametrize("seed", range(25))
def test_every_encoding_and_every_split_is_redacted(seed):
    generator = random.Random(seed)
    value = "Zq" + "".join(generator.choices("ab9\"'\\/&<%$é +", k=generator.randint(6, 40))) + "7K"
    redactor = create_redactor([Secret("KEY", value)])
    for encode in (str, json.dumps, repr, shlex.quote, quote, quote_plus, html.escape):
        assert redactor.redact_text(f"<{encode(value)}>").replace('"', "").replace("'", "") == "<[redacted:KEY]>"
    if len(value) >= 12:
        assert "[redacted:KEY]" in redactor.redact_text(base64.b64encode(f"user:{value}".encode()).decode())
    for index in range(4, len(value)):
        assert redactor.redact_text(f"a {value[:index]}", is_incomplete=True) == "a [redacted:KEY]"
        assert redactor.redact_text(f"a {value} b", start=2 + index) == "[redacted:KEY] b"


def test_value_that_a_program_has_truncated_is_redacted():
    redactor = create_redactor([Secret("KEY", TOKEN + TOKEN.lower())])
    assert redactor.redact_text(f"'{TOKEN[:13]}...{TOKEN.lower()[-14:]}'") == "'[redacted:KEY]...[redacted:KEY]'"


def test_plain_word_is_redacted_only_as_a_whole_word():
    redactor = create_redactor([Secret("KEY", "orchid")])
    assert redactor.redact_text("test_orchids \x1b[31morchid") == "test_orchids \x1b[31m[redacted:KEY]"


@pytest.mark.parametrize("prefix", ["sk-ant-api03-", "github_pat_1", "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0."])
def test_prefix_that_all_keys_of_a_type_share_is_not_secret(prefix):
    redactor = create_redactor([Secret("KEY", prefix + TOKEN)])
    assert redactor.find_secret_name(f"A key looks like {prefix}EXAMPLE".encode()) is None
    assert redactor.redact_text(f"{prefix}{TOKEN[:9]}...") == "[redacted:KEY]..."
