"""Detects gates that are Makefile targets, or scripts that CI runs."""

import re

from shipfold.ops.settings.gate_detection.project import GateCommands, Project

_CI_TEST_SCRIPT = re.compile(r"(?:(?:ba)?sh )?(?:\./)?((?:[\w.-]+/)*(?:run[-_]?)?tests?(?:\.sh)?)(?: .*)?")


async def detect_script_gates(project: Project) -> GateCommands:
    """Return the Makefile's test target, or else the project's test scripts that CI runs."""
    targets = set()
    for name in ("Makefile", "makefile", "GNUmakefile"):
        for rule_targets in re.findall(r"^([\w .-]+):(?!=)", await project.read_text(name), re.MULTILINE):
            targets.update(rule_targets.split())
    for target in ("test", "tests", "check"):
        if target in targets:
            return {"test": [f"make {target}"]}
    matches = filter(None, map(_CI_TEST_SCRIPT.fullmatch, project.list_ci_commands()))
    return {"test": [match[0] for match in matches if project.has_file(match[1])]}
