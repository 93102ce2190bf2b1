#!/bin/sh
# Installs the programs that tests need, where that is allowed. Otherwise their tests skip.
set -u

# Debian has no Ollama. conda-forge's build for the CPU takes 80 MB.
programs=$(cd "$(dirname "$0")/.." && pwd)/.venv-programs
if ! PATH=$programs/bin:$PATH command -v ollama >/dev/null; then
    command -v micromamba >/dev/null &&
        micromamba create --quiet --yes --prefix "$programs" --override-channels --channel conda-forge 'ollama=*=cpu*' ||
        echo "Some tests will skip. To run them, install ollama, or micromamba to fetch it."
fi

PATH=$PATH:/usr/sbin$(printf ':%s' /usr/lib/postgresql/*/bin)
missing=
for pair in initdb:postgresql bwrap:bubblewrap chromium:chromium espeak-ng:espeak-ng nats-server:nats-server \
    pgbouncer:pgbouncer; do
    command -v "${pair%:*}" >/dev/null || missing="$missing ${pair#*:}"
done
[ -n "$missing" ] || exit 0

if [ "$(id -u)" = 0 ]; then
    as_root=
elif [ -n "${CI:-}" ]; then
    as_root="sudo -n"
else
    echo "Some tests will skip. To run them, install:$missing"
    exit 0
fi
# shellcheck disable=SC2086
$as_root apt-get update -qq &&
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $missing ||
    echo "Could not install:$missing"
