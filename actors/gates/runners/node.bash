# Runs the node executable $1 with the remaining arguments, so that it and its descendants preload the adapters.
preload_option=" --require \"${BASH_SOURCE[0]%/*}/node/preload.cjs\""
NODE_OPTIONS=" $NODE_OPTIONS"
NODE_OPTIONS="${NODE_OPTIONS//"$preload_option"/}"
# The permission model would deny access to the adapters.
[[ -n "$SHIPFOLD_NESTED" || "$NODE_OPTIONS $* " == *--?(experimental-)"permission "* ]] || NODE_OPTIONS+="$preload_option"
export NODE_OPTIONS="${NODE_OPTIONS# }"
[[ -n "$NODE_OPTIONS" ]] || unset NODE_OPTIONS
exec "$@"
