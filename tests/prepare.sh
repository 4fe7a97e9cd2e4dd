#!/bin/sh
# Install what the tests use beyond Python packages, or say which of them will be skipped.
set -u
cd "$(dirname "$0")/published" || exit 1

install_bubblewrap() {
    [ "$(id -u)" = 0 ] && sudo= || sudo="sudo -n"
    if command -v apt-get; then
        $sudo apt-get update && $sudo apt-get install -y bubblewrap
    else
        $sudo dnf install -y bubblewrap
    fi
}

command -v bwrap >/dev/null || install_bubblewrap >/dev/null 2>&1 ||
    echo "bubblewrap could not be installed: the tests of the namespace tier are skipped."

if ! cmp -s package.json node_modules/.installed; then
    npm install --silent --ignore-scripts --no-package-lock --no-audit --no-fund &&
        cp package.json node_modules/.installed ||
        echo "npm could not install the published Node servers: their tests are skipped."
fi
