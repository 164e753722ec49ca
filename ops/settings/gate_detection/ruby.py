"""Detects the gates of Ruby projects that use Bundler."""

from shipfold.ops.settings.gate_detection.project import GateCommands, Project, merge_commands

# The default directory of gems is read-only in the sandbox.
BUNDLER_SETUP = ("bundle config set --local path .bundle/gems", "bundle install")


async def detect_ruby_gates(repository: Project) -> GateCommands:
    """Return the gates of each directory that has a Gemfile and tests."""
    gate_tables = []
    for directory in repository.list_project_directories("Gemfile"):
        project = repository.open_directory(directory)
        if test_command := _select_test_command(project):
            linter_commands = ["bundle exec rubocop"] if project.has_file(".rubocop.yml") else []
            gates = {"setup": list(BUNDLER_SETUP), "optional": linter_commands, "test": [test_command]}
            gate_tables.append(project.prefix_commands(gates))
    return merge_commands(gate_tables)


def _select_test_command(project: Project) -> str:
    top_directories = {path.partition("/")[0] for path in project.paths if path.endswith(".rb")}
    if project.has_file(".rspec") or "spec" in top_directories:
        return "bundle exec rspec"
    if "test" in top_directories and project.has_file("Rakefile"):
        return "bundle exec rails test" if project.has_file("bin/rails") else "bundle exec rake test"
    return ""
