# Runs in the sandbox: gives the workspace the history and hooks of the user's clone, then runs the pre-push hook.
# The input files are in the directory of this script.
set -euo pipefail
inputs=$(dirname "$0") hook=$1 ref=$2 commit=$3 remote=$4 url=$5

rm -rf .git
git -c init.defaultBranch=main init --quiet --template=
cp "$inputs/alternates" .git/objects/info/
cp "$inputs/packed-refs" .git/
if [ -s "$inputs/shallow" ]; then cp "$inputs/shallow" .git/; fi
git config "remote.$remote.url" "$url"
git update-ref "$ref" "$commit"
git symbolic-ref HEAD "$ref"
git read-tree HEAD
source "$inputs/install_hook.sh"

export GIT_LFS_SKIP_PUSH=1  # The upload needs the user's credentials, so the caller does it.
exec "$hook" "$remote" "$url" < "$inputs/stdin"
