#!/bin/sh
# Installs the programs that tests need, where that is allowed. Otherwise their tests skip.
set -u

# Debian has no Ollama. conda-forge's build for the CPU takes 80 MB.
root=$(cd "$(dirname "$0")/.." && pwd)
programs=$root/.venv-programs
if ! PATH=$programs/bin:$PATH command -v ollama >/dev/null; then
    command -v micromamba >/dev/null &&
        micromamba create --quiet --yes --prefix "$programs" --override-channels --channel conda-forge 'ollama=*=cpu*' ||
        echo "Some tests will skip. To run them, install ollama, or micromamba to fetch it."
fi

install_packages() {
    if [ "$(id -u)" = 0 ]; then
        as_root=
    elif [ -n "${CI:-}" ]; then
        as_root="sudo -n"
    else
        echo "Some tests will skip. To run them, install: $*"
        return
    fi
    $as_root apt-get update -qq &&
        $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" ||
        echo "Could not install: $*"
}

PATH=$PATH:/usr/sbin$(printf ':%s' /usr/lib/postgresql/*/bin)
missing=
for pair in initdb:postgresql bwrap:bubblewrap chromium:chromium espeak-ng:espeak-ng nats-server:nats-server \
    pgbouncer:pgbouncer node:nodejs npm:npm; do
    command -v "${pair%:*}" >/dev/null || missing="$missing ${pair#*:}"
done
# shellcheck disable=SC2086
[ -z "$missing" ] || install_packages $missing
# Apart from the others, since not every distribution has it. It only makes the page's tests quicker.
if ! command -v chromium-headless-shell >/dev/null && apt-cache show chromium-headless-shell >/dev/null 2>&1; then
    install_packages chromium-headless-shell
fi

# AG-UI's official client is written in JavaScript.
client=1.0.5
grep -qs "\"version\": \"$client\"" "$root/.venv-node/node_modules/@ag-ui/client/package.json" ||
    npm install --prefix "$root/.venv-node" --no-save --no-package-lock --ignore-scripts --no-audit --no-fund \
        --loglevel error "@ag-ui/client@$client" ||
    echo "Some tests will skip. To run them, install npm to fetch @ag-ui/client."
