"""A mock of `glab` that accepts only real flags. It stores its project in the file $MOCK_GLAB_STATE_FILE."""

import argparse
import json
import os
from pathlib import Path

FLAGS_BY_COMMAND = {
    ("mr", "list"): "source-branch= all output=",
    ("mr", "create"): "source-branch= target-branch= draft title= description= yes",
    ("issue", "list"): "all per-page= output=",
    ("issue", "create"): "title= description= yes",
    ("issue", "view"): "output=",
}


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", nargs="+")
    resource_type, action, *issue_numbers = parser.parse_known_args()[0].command
    for flag in (*FLAGS_BY_COMMAND[resource_type, action].split(), "repo="):
        parser.add_argument(f"--{flag.rstrip('=')}", action="store" if flag.endswith("=") else "store_true")
    arguments = vars(parser.parse_args())
    state_file = Path(os.environ["MOCK_GLAB_STATE_FILE"])
    project = json.loads(state_file.read_text())
    if action == "create":
        assert arguments["yes"], "without --yes, glab would prompt for confirmation"
        url_segment = "merge_requests" if resource_type == "mr" else "issues"
        url = f"{arguments['repo']}/-/{url_segment}/{len(project[resource_type]) + 1}"
        project[resource_type].append(
            arguments | {"web_url": url, "state": "opened", "source_project_id": 1, "target_project_id": 1}
        )
        state_file.write_text(json.dumps(project))
        print(f"Creating it in {arguments['repo']}\n\n{url}\n")
    else:
        assert arguments["output"] == "json"
        resources = [
            resource
            for resource in project[resource_type]
            if resource.get("source_branch") == arguments.get("source_branch")
        ]
        print(json.dumps(resources[int(issue_numbers[0]) - 1] if issue_numbers else resources))


if __name__ == "__main__":
    main()
