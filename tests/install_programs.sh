#!/bin/sh
# Installs the Debian packages that tests need, where that is allowed. Otherwise their tests skip.
set -u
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
