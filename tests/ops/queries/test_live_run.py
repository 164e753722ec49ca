"""The spend of open tasks: a model call is reserved while in flight, and spent once answered or abandoned."""

import httpx
import pytest
from rich.console import Console

from shipfold.actors.runtime.run_cache import append_pending_events, open_journal, open_run_log
from shipfold.events.journal import ModelCalled, ModelReplied, TaskClaimed
from shipfold.events.value_objects import Spend
from shipfold.ops import bootstrap
from shipfold.ops.dashboard.routes import Dashboard
from shipfold.ops.queries import run_list, run_lookup
from shipfold.ops.queries.run_status import load_run_status
from shipfold.ops.runs import user_input
from shipfold.ops.views.live_display import render_live_display
from shipfold.ops.views.status import print_status
from shipfold.projections.state.fold import fold_run_events
from tests.support.decider import DeciderHarness
from tests.support.environment import PLAIN_WORKFLOW

MAX_COST = Spend(usd=3.0, input_tokens=900, output_tokens=100, call_count=1)
ACTUAL_COST = Spend(usd=0.25, input_tokens=80, output_tokens=20, call_count=1)
RESERVED_TEXT = "$3.00 for 1 call in flight"


async def start_run_with_call_in_flight(bus):
    """Return the log of the run `r`, and the journal of its open task."""
    run_log = open_run_log(bus.log, "r")
    await run_log.append_event(DeciderHarness(PLAIN_WORKFLOW.read_text()).events[0])
    await append_pending_events(run_log)
    journal = open_journal(bus.log, "r", "baseline#1")
    await journal.append_event(TaskClaimed("worker", "host"))
    await journal.append_event(ModelCalled("model", 1, MAX_COST))
    return run_log, journal


@pytest.mark.parametrize(("outcome", "expected_spend"), [("answered", ACTUAL_COST), ("cancelled", MAX_COST)])
async def test_every_view_separates_spent_from_reserved(outcome, expected_spend, capsys):
    async with bootstrap.open_bus() as bus:
        run_log, journal = await start_run_with_call_in_flight(bus)

        status = await load_run_status(bus, "r")
        assert (status.cost, status.spend, status.reserved) == (0, Spend(), MAX_COST)
        (entry,) = await run_list.list_runs(bus)
        assert (entry.spend, entry.reserved) == (Spend(), MAX_COST)

        print_status(status, as_json=False)
        output = capsys.readouterr().out
        assert "spent      $0.00" in output
        assert f"reserved   {RESERVED_TEXT}" in output

        live_run = await run_lookup.load_live_run(bus, "r")
        display = render_live_display(
            live_run.run, live_run.reserved_spend, 0, live_run.describe_activity, 200, 40
        )
        Console(width=200).print(display)
        output = capsys.readouterr().out
        assert "$0.00 of $20" in output
        assert RESERVED_TEXT in output

        transport = httpx.ASGITransport(Dashboard(bus, "/ui").create_app())
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            html = (await client.get("/ui/runs/r")).text
        assert '<p class="metric">$0.00 ' in html
        assert RESERVED_TEXT in html

        if outcome == "answered":
            await journal.append_event(ModelReplied("model", {}, ACTUAL_COST))
        else:
            await user_input.cancel_run(run_log)
        status = await load_run_status(bus, "r")
        assert (status.spend, status.reserved) == (expected_spend, Spend())


async def test_journal_spend_does_not_modify_folded_state():
    async with bootstrap.open_bus() as bus:
        _, journal = await start_run_with_call_in_flight(bus)
        await journal.append_event(ModelReplied("model", {}, ACTUAL_COST))
        live_run = await run_lookup.load_live_run(bus, "r")
    run = live_run.run
    assert run.spend == run.tasks["baseline#1"].spend == run.steps["baseline"].spend == ACTUAL_COST
    assert live_run._folded_run.tasks == fold_run_events(live_run.events).tasks
