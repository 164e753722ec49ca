"""Defines the `shipfold answer` command and its options."""

import click

from shipfold.ops.command_options import json_option, run_argument, wrap_async_command
from shipfold.ops.exit_status import EXIT_STATUS_BY_STATE
lazy from shipfold.ops import bootstrap, prompts
lazy from shipfold.ops.queries import run_lookup
lazy from shipfold.ops.queries.run_status import load_run_status
lazy from shipfold.ops.runs import user_input
lazy from shipfold.ops.terminal import print_progress
lazy from shipfold.ops.views.status import print_status


@click.command("answer")
@run_argument
@click.argument("answers", nargs=-1, metavar="[ANSWER]...")
@click.option(
    "--recommended", "use_recommended", is_flag=True, help="Use the recommendation for each remaining question."
)
@click.option("-m", "--message", default="", metavar="TEXT", help="An additional message for the agents.")
@click.option("--task", "task_id", default="", help="Answer only the questions of this task.")
@json_option
@wrap_async_command
async def command(
    id_prefix: str, answers: tuple[str, ...], use_recommended: bool, message: str, task_id: str, as_json: bool
) -> int:
    """Answer a run's questions, and resume it.

    Pass one ANSWER for each question: an option, its number, or free text. With no ANSWER, the command prompts at
    a terminal, and otherwise prints the questions. At a round cap, the options are more, ship and redesign.
    """
    async with bootstrap.open_bus() as bus:
        run_log = await run_lookup.load_run(bus, id_prefix)
        requests = user_input.list_question_requests(run_log.state, task_id)
        question_count = sum(len(request.questions) for request in requests)
        if use_recommended:
            blank_answers = [""] * (question_count - len(answers))  # A blank answer selects the recommendation.
            await user_input.submit_answers(run_log, [*answers, *blank_answers], message, task_id)
        elif message and not answers and question_count == 1:
            await user_input.submit_answers(run_log, [message], "", task_id)
        elif answers or message or not question_count:
            await user_input.submit_answers(run_log, answers, message, task_id)
        elif not (prompts.is_interactive() and await prompts.prompt_for_input(run_log)):
            print_progress(prompts.format_pending_input(run_log.state) + "\n")
            print_status(await load_run_status(bus, run_log.state.id), as_json)
            return EXIT_STATUS_BY_STATE["waiting"]
        return await prompts.resume_and_prompt(bus, run_log, as_json)
