"""Detects the gates of Maven and Gradle builds. Both download their dependencies when they run."""

import re
import shutil

from shipfold.ops.settings.gate_detection.project import GateCommands, Project, is_subdirectory, merge_commands

_GRADLE_FILES = ("settings.gradle", "settings.gradle.kts", "build.gradle", "build.gradle.kts")
_SOURCE_SUFFIXES = (".java", ".kt", ".groovy", ".scala")
_LINTER_GOAL = re.compile(
    r"\b((?:spotless|checkstyle|pmd):check|(?:spotless|ktlint)Check|checkstyleMain|detekt)\b"
)
_PACKAGING_COMMAND = re.compile(r"\bmvnw?\b.* (verify|package|install)\b")


async def detect_jvm_gates(repository: Project) -> GateCommands:
    """Return the gates of each outermost build, which includes the modules below it."""
    gate_tables = []
    directories = repository.list_project_directories("pom.xml", *_GRADLE_FILES)
    for directory in directories:
        project = repository.open_directory(directory)
        if is_subdirectory(directory, directories):
            continue
        if project.is_eligible(has_tests=project.has_tests(*_SOURCE_SUFFIXES)):
            gate_tables.append(project.prefix_commands(await _detect_build_gates(project)))
    return merge_commands(gate_tables)


async def _detect_build_gates(project: Project) -> GateCommands:
    ci_text = "\n".join(project.list_ci_commands())
    goals = _LINTER_GOAL.findall(ci_text)
    if project.has_file("pom.xml"):
        program = "./mvnw" if project.has_file("mvnw") and not shutil.which("mvn") else "mvn"
        # A module may need the jar of another, which the `test` phase does not build.
        needs_jars = "<module>" in await project.read_text("pom.xml") and _PACKAGING_COMMAND.search(ci_text)
        return {
            "optional": [f"{program} --batch-mode {goal}" for goal in goals if ":" in goal],
            "test": [f"{program} --batch-mode --fail-at-end {'package' if needs_jars else 'test'}"],
        }
    program = "./gradlew" if project.has_file("gradlew") else "gradle"
    return {
        "optional": [f"{program} --no-daemon {goal}" for goal in goals if ":" not in goal],
        "test": [f"{program} --no-daemon --continue test"],
    }
