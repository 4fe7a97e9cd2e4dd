#!/bin/bash
# Drive real agent clients through `plugsup setup`. Arguments go to __main__.py.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [[ $(id -u) != 0 ]]; then
    echo "This makes namespaces and then becomes an ordinary user, so run it as root." >&2
    exit 1
fi

# The ordinary user has only the system's PATH.
if ! PATH=/usr/local/bin:/usr/bin npm version 2>/dev/null | grep -Eq "node: '[2-9][0-9]\."; then
    echo "The clients need Node 20 or newer, with npm, in /usr/bin or /usr/local/bin." >&2
    exit 1
fi

missing=()
for pair in bwrap:bubblewrap git:git ip:iproute2 chromium:chromium; do
    command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
done
[[ -d /usr/share/fonts/truetype/dejavu ]] || missing+=(fonts-dejavu-core)
if ((${#missing[@]})); then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
fi

# In a PID namespace no daemon outlives the run. Its first process is a shell, which reaps orphans.
exec unshare --pid --fork --kill-child --mount-proc \
    bash -c '"$@"; exit $?' bash .venv/bin/python -m tests.clients "$@"
