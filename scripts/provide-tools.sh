#!/bin/sh
# Puts the programs that tests/deploy needs into a virtual environment. It needs no root, and
# installs nothing outside that folder. What it cannot get, it names: the tests then look on PATH,
# or skip. Usage: provide-tools.sh VENV
venv=$(cd "${1:?usage: provide-tools.sh VENV}" && pwd) || exit 1
home=$venv/tools
log=$venv/tools.log
cluster_tools="helm kube-apiserver kube-controller-manager kubectl etcd docker-compose actionlint"

missing() {
    for program in "$@"; do [ -x "$venv/bin/$program" ] || printf ' %s' "$program"; done
}

# Usage: from_conda_forge FOLDER PROGRAMS PACKAGE...
from_conda_forge() {
    prefix=$home/$1 programs=$2
    shift 2
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "none of micromamba, mamba and conda is on PATH"
        return 1
    }
    rm -rf "$prefix"
    "$conda" create -q -y -p "$prefix" --override-channels -c conda-forge "$@" || return 1
    for program in $programs; do ln -sf "$prefix/bin/$program" "$venv/bin/$program"; done
}

# Debian's promtool is newer than conda-forge's. Up to Debian 12 it is in the server's package.
promtool_from_apt() (
    work=$home/apt
    trap 'rm -rf "$work"' EXIT
    mkdir -p "$work/lists/partial" "$work/cache" && cd "$work" || exit 1
    set -- -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache"
    apt-get "$@" update
    apt-get "$@" download promtool || apt-get "$@" download prometheus || exit 1
    dpkg-deb -x ./*.deb . && usr/bin/promtool --version && mv -f usr/bin/promtool "$venv/bin/"
)

# shellcheck disable=SC2086
[ -n "$(missing $cluster_tools promtool)" ] || exit 0
echo "Fetching the tools for the deployment tests..."
mkdir -p "$home" || exit 1
{
    # shellcheck disable=SC2086
    [ -z "$(missing $cluster_tools)" ] ||
        from_conda_forge cluster "$cluster_tools" 'kubernetes-helm>=4' 'kubernetes-server>=1.30' \
            kubernetes-client etcd 'docker-compose>=2.24' actionlint
    [ -z "$(missing promtool)" ] || promtool_from_apt ||
        from_conda_forge prometheus promtool prometheus
} >"$log" 2>&1

# shellcheck disable=SC2086
left=$(missing $cluster_tools promtool)
[ -z "$left" ] ||
    echo "kvrelay: could not fetch$left (see $log). They come from conda-forge, through" \
        "micromamba, mamba or conda. Tests that need one will skip, unless it is on PATH." >&2
