"""A custom projection that counts model calls per stage: shipfold events | python calls_by_stage.py"""

import collections
import json
import sys

call_counts = collections.Counter()
for event in map(json.loads, sys.stdin):
    if event["type"] == "task.finished" and event["spend"].get("calls"):
        stage_name = event["task"].split("#")[0].split("/")[0]
        call_counts[stage_name] += event["spend"]["calls"]
print(json.dumps(call_counts))
