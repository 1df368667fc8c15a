# The launcher's side on a TPU worker: bash worker.sh ACTION [ARGUMENT]...
# ssh may repeat a command whose answer was lost, so every action is safe to repeat.
set -euo pipefail
self=$(realpath "$0")
cd "$(dirname "$self")/../.."
touch heard sweep.log

# An installation or a sweep holds this lock. Unlike a process number, it outlives no reboot.
busy() { ! flock --shared --nonblock busy.lock true; }
detach() { setsid nohup bash "$self" "$@" </dev/null >>sweep.log 2>&1 & }

install() {
    exec 9>busy.lock
    flock 9
    [[ ! -e installed ]] || return 0
    rm -rf tools venv
    # The image's own Python is too old, and uv fetches a newer one.
    python3 -m pip install --quiet --target tools uv
    tools/bin/uv venv --quiet --python "$(<python-version)" venv
    tools/bin/uv pip install --quiet --python venv/bin/python -r requirements.txt
    touch installed heard
}

start() { # ATTEMPT ARGUMENT...
    [[ ! -e $1.pid ]] || return 0
    exec 9>busy.lock
    flock --wait 30 9
    [[ -e $1.pid ]] || detach run "$@" # It inherits the lock.
}

run() { # ATTEMPT ARGUMENT...
    local status=0
    source ./environment.sh
    PYTHONUNBUFFERED=1 venv/bin/python -m jaxfourier "${@:2}" 9>&- &
    echo $! >"$1.pid"
    wait $! || status=$?
    echo $status >"$1.status"
    touch heard
}

status() { # ATTEMPT
    local status=running
    busy || status=$(cat "$1.status" 2>/dev/null || echo vanished)
    # The size is read last, so that it covers the whole log of a sweep that has ended.
    echo "jaxfourier-status $(hostname) $status $(wc -c <sweep.log) end"
}

log() { # OFFSET
    echo "jaxfourier-log $(tail -c +$(($1 + 1)) sweep.log | base64 -w0) end"
}

stop() { # ATTEMPT SECONDS
    busy || return 0
    kill -TERM "$(<"$1.pid")" || true
    flock --shared --wait "$2" busy.lock true && return 0
    kill -KILL "$(<"$1.pid")" || true
    flock --shared --wait 30 busy.lock true
}

backstop() { detach when_abandoned "$@"; }

when_abandoned() { # SECONDS COMMAND...
    exec 8>backstop.lock
    flock --nonblock 8 || return 0
    while rm -f heard && sleep "$1"; do
        if ! busy && [[ ! -e heard ]] && "${@:2}"; then return 0; fi
    done
}

"$@"
