#!/bin/bash
# Add published MCP servers and check a real call of each. Arguments go to __main__.py.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [[ $(id -u) != 0 ]]; then
    echo "This makes namespaces and then becomes an ordinary user, so run it as root." >&2
    exit 1
fi

# The ordinary user has only the system's PATH.
if ! PATH=/usr/local/bin:/usr/bin npm version 2>/dev/null | grep -Eq "node: '[2-9][0-9]\."; then
    echo "The servers need Node 20 or newer, with npm, in /usr/bin or /usr/local/bin." >&2
    exit 1
fi

missing=()
for pair in bwrap:bubblewrap git:git ip:iproute2 chromium:chromium \
    psql:postgresql-client redis-server:redis-server; do
    command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
done
compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || missing+=(postgresql)
[[ -d /usr/share/fonts/truetype/dejavu ]] || missing+=(fonts-dejavu-core)
/usr/bin/python3 -c 'import pip' 2>/dev/null || missing+=(python3-pip)
if ((${#missing[@]})); then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
fi

exec .venv/bin/python -m tests.servers "$@"
