#!/usr/bin/env bash
# Install the last commit outside the checkout, from a wheel and from a git URL, and use each.
set -euo pipefail
project=$(cd "$(dirname "$0")/../.." && pwd)
python=$project/.venv/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$project" clone
"$python" -m pip wheel --quiet --no-deps --wheel-dir dist ./clone
cp -r clone/examples/notes notes
rm -rf clone

expect() {
    local wanted=$1 found
    shift
    found=$("$@" 2>&1) && grep -qF -- "$wanted" <<<"$found" && return
    printf 'FAILED: %s\nwanted: %s\n%s\n' "$*" "$wanted" "$found"
    exit 1
}

for source in "$(echo "$scratch"/dist/*.whl)" "git+file://$project"; do
    # Both use one state folder, whose data must outlast a move of plugsup itself.
    venv=$(mktemp -d "$scratch/my énv.XXX")
    "$python" -m venv --without-pip "$venv"
    "$python" -m pip --python "$venv/bin/python" install --quiet \
        --constraint "$project/constraints.txt" "$source"
    plugsup() { PLUGSUP_HOME=$scratch/state "$venv/bin/plugsup" "$@"; }

    expect notes plugsup install ./notes --yes
    expect milk plugsup call notes__add '{"text": "buy milk"}'
    for tier in namespace landlock; do
        expect read_spill plugsup tools --with all --sandbox $tier
    done
    [[ -e learnt ]] || expect Remembered plugsup call learn '{"lesson": "tea is hot"}' --with memory
    touch learnt
    expect "tea is hot" plugsup call memory_recall '{"query": "tea"}' --with memory
    expect plugin.json plugsup init "$venv-new/plugin" --extension --json
    expect plugin__ plugsup tools "$venv-new/plugin"
    expect _plugsup_completion env _PLUGSUP_COMPLETE=bash_source "$venv/bin/plugsup"
    echo "ok: ${source##*/}"
done
