#!/bin/sh
# Names what is missing before pip buries it in a build log. Usage: check-tools.sh PYTHON CXX
python=$1 cxx=$2

missing() {
    echo "kvrelay: $1" >&2
    exit 1
}

[ "$(uname -s)" = Linux ] || missing "NIXL, which moves the KV blocks, runs only on Linux"
command -v "${cxx%% *}" >/dev/null ||
    missing "the C++ compiler '$cxx' is missing: install one (apt-get install g++), or set CXX"
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
    missing "'$python' is not Python 3.11 or newer: name one with make PYTHON=..."
"$python" -c 'import ensurepip' 2>/dev/null ||
    missing "Python's venv module is missing: apt-get install python3-venv"
[ -f "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" ] ||
    missing "Python's headers are missing: apt-get install python3-dev"
