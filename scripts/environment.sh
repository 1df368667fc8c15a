# Sourced by the other scripts: install_project [EXTRA [VENV]] makes .venv, installs, and activates it.
# Set PYTHON to choose the interpreter, or to several to try in turn. Set UV to uv's path to install
# with it. Otherwise pip installs, since uv does not read pip's settings.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# find_python [MODULE] prints the first interpreter that has the module, by default venv's installer.
find_python() {
  local candidate module=${1:-ensurepip}
  for candidate in ${PYTHON:-python3 python python3.14 python3.13 python3.12 python3.11}; do
    if "$candidate" -c "import $module, sys; sys.exit(sys.version_info < (3, 11))" 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "jaxfourier needs Python 3.11 or later, with venv. Install it, or set PYTHON to its path." >&2
  return 2
}

# install_into VENV REQUIREMENT...
install_into() {
  local python=$1/bin/python
  shift
  if [ -n "${UV:-}" ]; then
    "$UV" pip install --quiet --python "$python" "$@"
  else
    "$python" -m pip install --quiet --no-compile "$@"
  fi
}

install_project() {
  local extra=${1:-} venv=${2:-.venv} python
  local stamp="$root/$venv/installed${extra:+-$extra}"
  cd "$root"
  if [ ! -x "$venv/bin/pip" ]; then
    python=$(find_python)
    "$python" -m venv "$venv"
  fi
  if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing into $venv. The first time takes a few minutes." >&2
    install_into "$venv" --editable ".${extra:+[$extra]}" >&2
    cp pyproject.toml "$stamp"
  fi
  export PATH="$root/$venv/bin:$PATH"
}
