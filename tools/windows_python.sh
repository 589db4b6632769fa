#!/usr/bin/env bash
# Windows's own CPython and torch, under wine, in the folder .venv-windows.
#
#   windows_python.sh --set-up WHEEL   install them (about 2 GB the first time), and then that wheel
#   windows_python.sh ARGUMENTS        run python.exe
#
# It needs Debian's wine and wine64, micromamba, and a Python 3.11 with pip.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)/.venv-windows
python=$root/python
export WINEPREFIX=$root/wine WINEDEBUG=-all KMP_AFFINITY=disabled OMP_NUM_THREADS=1
# No installers for Mono and Gecko, no menu entries, no debugger at a crash, and Microsoft's own C runtime.
export WINEDLLOVERRIDES='mscoree,mshtml=;winemenubuilder.exe,winedbg.exe=d;ucrtbase=n,b'
export WINEPATH="Z:$python;Z:$python/Library/bin"

# pip would read the dependencies' markers for this system, so each package is named.
install() {
    "${PYTHON:-python3}" -m pip install --quiet --upgrade --no-deps --platform win_amd64 --python-version 3.11 \
        --only-binary :all: --target "$python/Lib/site-packages" "$@"
}

if [[ ${1:-} != --set-up ]]; then
    exec wine "$python/python.exe" "$@"
fi
if [[ ! -e $root/.ready ]]; then
    mkdir -p "$root"
    "${CONDA:-micromamba}" create --yes --quiet --prefix "$python" --platform win-64 --channel conda-forge python=3.11
    install torch==2.13.0 'numpy<2.3' filelock fsspec jinja2 markupsafe mpmath networkx sympy typing_extensions \
        cloudpickle colorama psutil tqdm xxhash
    "${PYTHON:-python3}" -m compileall -q -j 0 -x 'site-packages|test' "$python/Lib"
    winecfg -v win10 </dev/null 2>&1 | cat
    touch "$root/.ready"
fi
install "$2"
