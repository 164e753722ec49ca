# Runs the Gradle executable $1 with the remaining arguments, and with the init script that streams results.
[[ -n "$SHIPFOLD_NESTED" ]] && exec "$@"
runners_directory="${0%/*}"
# The configuration cache cannot store the listener. Without `--continue`, a tolerated failure would hide later ones.
SHIPFOLD_NESTED=1 exec "$1" --init-script "$runners_directory/results.gradle" --continue \
  "-Dshipfold.reports=$runners_directory/../reports" -Dorg.gradle.configuration-cache=false "${@:2}"
