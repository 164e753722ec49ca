# Sourced before a gate's test command. Makes the test runners that the command starts load their adapters.
shipfold_runners="${BASH_SOURCE[0]%/*}"

# Scripts probe for programs with `command -v`, so a shim must not exist without its program.
shipfold_unused_shims=()
for shipfold_shim in "$shipfold_runners"/{bin,python_bin}/*; do
  type -P "${shipfold_shim##*/}" > /dev/null || shipfold_unused_shims+=("$shipfold_shim")
done
command -p rm -f -- "${shipfold_unused_shims[@]}"

export PATH="$shipfold_runners/bin:$shipfold_runners/python_bin:$PATH"
export PYTHONPATH="$shipfold_runners${PYTHONPATH:+:$PYTHONPATH}"
export SPEC_OPTS="--require \"$shipfold_runners/rspec.rb\"${SPEC_OPTS:+ $SPEC_OPTS}"
# A test file that cannot be imported yet must not prevent the others from running.
export PYTEST_ADDOPTS="--continue-on-collection-errors${PYTEST_ADDOPTS:+ $PYTEST_ADDOPTS}"
# On a cache hit, Turborepo replays a task's log and runs no test.
export TURBO_FORCE=true

# These wrappers are started by path, so a shim on PATH cannot shadow them.
function ./mvnw { bash "$shipfold_runners/maven.bash" ./mvnw "$@"; }
function ./gradlew { bash "$shipfold_runners/gradle.bash" ./gradlew "$@"; }
