"""Runs a real PostgreSQL as a service under each backend, as root and as a user."""

import shlex

from shipfold.actors.sandbox.service import build_service_script
from tests.support.prerequisites import require_program
from tests.support.sandbox_runner import run_commands

POSTGRES_COMMAND = """
PATH=$PATH:$(printf '%s\\n' /usr/lib/postgresql/*/bin | tail -n 1)
initdb -D data -U app -A trust --no-locale --no-sync
exec postgres -D data -F -h 127.0.0.1 -p 25432 -k ''
"""
# When this script exits, the wrapper's stdin closes, which requests the shutdown.
CLIENT_SCRIPT = """
until pg_isready -q -h 127.0.0.1 -p 25432 || grep -q 'error:\\|FATAL:  [^t]' log; do sleep 0.1; done
psql -h 127.0.0.1 -p 25432 -U app postgres -Atc 'select 6 * 7' >result
"""


def test_postgres_serves_queries_and_shuts_down(sandbox_directory, variant_options, user_id):
    require_program("pg_isready")
    if user_id == 0 and "restriction" in variant_options:
        expected_texts = ["cannot be run as root"]  # This variant has no user namespaces.
    else:
        expected_texts = ["database system is shut down", "\n42"]
    script = build_service_script(POSTGRES_COMMAND, sandbox_directory / "writable")
    command = f"touch log; ({CLIENT_SCRIPT}) | setsid -w bash -c {shlex.quote(script)} 2>log; cat log result"
    results = run_commands(sandbox_directory, {"query": command}, user_id=user_id, **variant_options)
    for expected_text in expected_texts:
        assert expected_text in results["query"].output
