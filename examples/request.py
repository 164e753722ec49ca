"""Requests a run and waits until it stops. The only dependency is nats-py.

NATS_URL=... python request.py ID REPO SPEC_FILE [BASE]
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import nats
from nats.js.api import ConsumerConfig, DeliverPolicy

STOP_EVENT_TYPES = {"run.delivered", "run.unverified", "run.waiting", "run.halted", "run.cancelled"}


async def request_run(run_id, repo, spec_path, base=None):
    """Request run `run_id` and print its outcome. Return exit status 0 if it is delivered, otherwise 1."""
    request = {"id": run_id, "repo": repo, "spec": Path(spec_path).read_text(encoding="utf-8"), "base": base}
    async with await nats.connect(os.environ["NATS_URL"]) as client:
        jetstream = client.jetstream()
        ack = await jetstream.publish("project.requested", json.dumps(request).encode())

        # Start at the last event, so that a run that has already stopped is reported immediately.
        subjects = [f"shipfold.run.{run_id}.run.*", f"shipfold.rejected.{run_id}"]
        config = ConsumerConfig(filter_subjects=subjects, deliver_policy=DeliverPolicy.LAST)
        subscription = await jetstream.subscribe(
            subjects[0], stream=ack.stream, config=config, ordered_consumer=True
        )
        while True:
            message = await subscription.next_msg(timeout=None)
            event = json.loads(message.data)
            # A very large event is stored as a blob reference, which has no type field.
            event_type = event.get("type") or message.subject.split(".", 3)[-1]
            is_rejected = event_type == "project.rejected" and message.metadata.sequence.stream > ack.seq
            if event_type in STOP_EVENT_TYPES or is_rejected:
                print(event_type, event.get("reason") or event.get("branch", ""))
                return 0 if event_type == "run.delivered" else 1


sys.exit(asyncio.run(request_run(*sys.argv[1:])))
