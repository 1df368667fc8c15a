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
    # If PyTorch is required, its CPU build is enough. The default build brings gigabytes of CUDA.
    tools/bin/uv pip install --quiet --python venv/bin/python --torch-backend=cpu -r requirements.txt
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

# Shows this folder to backstop.sh, once that has started.
link_backstop() { # FOLDER SECONDS
    local deadline=$((SECONDS + $2))
    until [[ -e $1/probe.log ]] || ((SECONDS >= deadline)); do sleep 0.05; done
    [[ ! -d $1 ]] || ln -sfn "$PWD" "$1/launch"
}

require_backstop() { # FOLDER SECONDS
    link_backstop "$@"
    if [[ ! -e $1/probe.log ]] || flock --shared --nonblock "$1/backstop.lock" true; then
        echo "The VM's startup script is not running." >&2
        return 1
    fi
    [[ -e $1/may-delete ]] || { cat "$1/probe.log" >&2; return 1; }
}

"$@"
