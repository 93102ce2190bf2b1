#!/bin/sh
# Runs the runtime's and teams' quick tests on the newest Python that can be had, because the runtime's
# fast path relies on asyncio's task hooks. The argument is the Python that ran the rest of the tests.
set -eu
home=.venv-newest

minor() { "$1" -c 'import sys; print(sys.version_info.minor)' 2>/dev/null; }

if command -v micromamba >/dev/null; then
    python=$home/conda/bin/python
    [ -x $python ] || micromamba create --quiet --yes --prefix "$PWD/$home/conda" \
        --override-channels --channel conda-forge python
else
    python=$1
    for number in $(seq 11 40); do
        if minor "python3.$number" >/dev/null; then python=python3.$number; fi
    done
fi

version=$(minor "$python")
if [ "$version" -le "$(minor "$1")" ]; then
    # conda-forge's is the newest there is, so the other tests have covered it.
    if command -v micromamba >/dev/null; then exit 0; fi
    echo "Skipped the tests on a newer Python: put a newer python3.X, or micromamba, on PATH."
    [ -z "${CI:-}" ]
    exit
fi

venv=$home/3.$version
if ! cmp -s pyproject.toml "$venv/pyproject.toml"; then
    "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --editable '.[test]'
    cp pyproject.toml "$venv"
fi
exec "$venv/bin/pytest" -n 2 --quick -rfE tests/runtime tests/teams
