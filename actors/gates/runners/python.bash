# Runs the Python program that a shim shadows, with the hook on PYTHONPATH even if the command replaced that variable.
runners_directory="${BASH_SOURCE[0]%/*}"
# A version manager such as pyenv searches PATH again, and must not find the shim.
PATH="${PATH//"$runners_directory/python_bin:"/}"
if [[ -z "$SHIPFOLD_NESTED" && "$PYTHONPATH:" != "$runners_directory:"* ]]; then
  export PYTHONPATH="$runners_directory${PYTHONPATH:+:$PYTHONPATH}"
fi
exec "${0##*/}" "$@"
