# Functions for the shims, which shadow programs on a gate's PATH.
runners_directory="${BASH_SOURCE[0]%/*}"

# Sets `program` to the path of the program that this shim shadows.
find_program() {
  program="$(PATH="${PATH##*"$runners_directory/bin:"}" type -P "${0##*/}")" && return
  echo "${0##*/}: command not found" >&2
  exit 127
}

# Opens descriptor 9 as a result stream to the collector, in the format named by the suffix $1.
open_stream() {
  local directory="$runners_directory/../reports" name="shim-$$-$RANDOM.$1"
  [[ -p "$directory/control" ]] && command -p mkfifo "$directory/streams/$name" || exit 126
  echo "$name" > "$directory/control"
  exec 9> "$directory/streams/$name"
  command -p rm "$directory/streams/$name"
  export SHIPFOLD_NESTED=1
}

# Runs a command and copies its standard output to the result stream, which the command does not inherit.
stream_output() {
  # `tee` reopens descriptor 3 by path, so it must be a pipe and not the command's log file.
  { "$@" 3>&- 9>&- | tee /dev/fd/3 >&9; exit "${PIPESTATUS[0]}"; } 3>&1 | cat
  return "${PIPESTATUS[0]}"
}
