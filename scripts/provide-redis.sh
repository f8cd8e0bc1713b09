#!/bin/sh
# Puts a redis-server into a virtual environment, unless one is on PATH. It needs no root, and
# changes nothing outside that folder. Usage: provide-redis.sh VENV
venv=$(cd "$1" && pwd) || exit 1
home=$venv/redis
server=$venv/bin/redis-server

for program in "$server" redis-server valkey-server; do
    "$program" --version >/dev/null 2>&1 && exit 0
done

# Unpacks the distribution's packages, using package lists of its own.
from_apt() (
    mkdir -p "$home/lists/partial" "$home/cache" && cd "$home" || exit 1
    set -- -qq -o "Dir::State::Lists=$home/lists" -o "Dir::Cache=$home/cache"
    apt-get "$@" update
    packages=$(apt-get "$@" --simulate --no-install-recommends install redis-server |
        awk '$1 == "Inst" { print $2 }')
    # shellcheck disable=SC2086
    apt-get "$@" download redis-server redis-tools $packages || exit 1
    for package in ./*.deb; do dpkg-deb -x "$package" . || exit 1; done
    rm -rf lists cache ./*.deb
    cat >"$server" <<'LAUNCHER'
#!/bin/sh
home=$(dirname "$(readlink -f "$0")")/../redis
LD_LIBRARY_PATH=$home/usr/lib/$(uname -m)-linux-gnu exec "$home/usr/bin/redis-server" "$@"
LAUNCHER
    chmod +x "$server"
)

from_conda_forge() {
    conda=$(command -v micromamba || command -v mamba || command -v conda) &&
        "$conda" create -q -y -p "$home" --override-channels -c conda-forge redis-server &&
        ln -s "$home/bin/redis-server" "$server"
}

echo "Fetching redis-server..."
: >"$venv/redis.log"
for source in from_apt from_conda_forge; do
    if $source >>"$venv/redis.log" 2>&1 && "$server" --version 2>>"$venv/redis.log"; then
        exit 0
    fi
    rm -rf "$home" "$server"
done
echo "kvrelay: could not fetch redis-server (see $venv/redis.log). Install it with" \
    "'apt-get install redis-server' or 'conda install -c conda-forge redis-server'." \
    "Until then, 'make run' runs embedded." >&2
