# Runs in the sandbox: runs the commit-msg hook on the file `message`, and writes the hook's version back to it.
set -euo pipefail
inputs=$(dirname "$0") hook=$1 ref=$2

head=$(git rev-parse HEAD)
# A hook may derive an issue key from the branch name. A conflicting ref name leaves HEAD detached.
if git update-ref "$ref" "$head" 2> /dev/null; then git symbolic-ref HEAD "$ref"; fi
source "$inputs/install_hook.sh"

cp "$inputs/message" .git/COMMIT_EDITMSG
GIT_EDITOR=: "$hook" .git/COMMIT_EDITMSG < /dev/null
cp .git/COMMIT_EDITMSG "$inputs/message"
