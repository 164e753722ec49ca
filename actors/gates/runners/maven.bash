# Runs the Maven executable $1 with the remaining arguments. Streams its log, then the reports that it wrote.
source "${0%/*}/shim.bash"
[[ -n "$SHIPFOLD_NESTED" ]] && exec "$@"

start_marker="$runners_directory/../maven-$$"
: > "$start_marker"
open_stream maven
# Otherwise a tolerated failure would hide the failures of later modules.
stream_output "$@" -Dmaven.test.failure.ignore=true | tee "$start_marker.log"
exit_status="${PIPESTATUS[0]}"

# XML cannot contain the NUL bytes of the separator.
find . -type f -newer "$start_marker" \
  \( -path '*/surefire-reports/TEST-*.xml' -o -path '*/failsafe-reports/TEST-*.xml' \) \
  -exec sh -c 'for report; do printf "\0report\0"; cat "$report"; done' sh {} + >&9
((exit_status == 0)) && grep -aqE 'There (are|was) (test failures|a timeout|an error)' "$start_marker.log" && exit 1
exit "$exit_status"
