# Sourced in the sandbox: copies the user's git config entries and hook files, listed in $inputs, into the workspace.
while IFS= read -r -d '' entry; do
    git config --add "${entry%%$'\n'*}" "${entry#*$'\n'}"
done < "$inputs/config"

while IFS= read -r -d '' source && IFS= read -r -d '' target; do
    rm -rf "./$target"
    mkdir -p "$(dirname "./$target")"
    cp -RP "$source" "./$target"
done < "$inputs/copies"

# Unfiltered files and the user's hook scripts may differ from the commit; a hook must not see them as changes.
git diff -z --name-only > "$inputs/modified"
git update-index -z --assume-unchanged --stdin < "$inputs/modified"
