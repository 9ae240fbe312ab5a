#!/usr/bin/env bash
# The part of launch_tpu.sh that runs on a TPU host. The first argument names a function below.
# gcloud repeats a command whose connection drops, so each is safe to run twice.
#
# A host runs up to two detached processes, `trainer` and `server`. Each has a folder in .job with
# its id, command, pid, log and exit status, and holds the folder's lock for as long as it lives.
set -euo pipefail
mkdir -p nlnet-source/.job/{trainer,server}
cd nlnet-source

is_running() { ! flock --shared --nonblock ".job/$1/lock" true; }

belongs_to() { [ "$2" = any ] || [ "$(cat ".job/$1/id" 2>/dev/null)" = "$2" ]; }

# state ID: "running ID COMMAND", "ended STATUS" or nothing. Prefixed, as gcloud prints too.
state() {
  belongs_to trainer "$1" || return 0
  if is_running trainer; then
    echo "job: running $(cat .job/trainer/id) $(cat .job/trainer/command)"
  else
    echo "job: ended $(cat .job/trainer/status 2>/dev/null || echo 1)" # none after a reboot
  fi
}

# prepare ARCHIVE ENGINE PYTHON: unpacks the source, and installs unless the versions are there.
prepare() {
  exec 8>.job/install.lock
  flock 8
  if is_running trainer; then
    echo "Another launch has started a job. Run this one again to attach to it." >&2
    exit 1
  fi
  stop any server
  if [ -e "../$1" ]; then
    rm -rf nlnet
    tar -xf "../$1"
    rm "../$1"
  fi
  local versions
  versions=$(cat pyproject.toml scripts/tpu/*.txt scripts/tpu/alias/pyproject.toml | cksum)
  if [ "$(cat ".venv-$2/versions" 2>/dev/null)" != "$versions" ]; then
    VENV=.venv-$2 PYTHON=$3 scripts/install_tpu.sh "$2"
    echo "$versions" >".venv-$2/versions"
  fi
}

supervise() {
  local folder=$1 status=0
  shift
  "$@" &
  echo "$! $$" >"$folder/pid"
  wait $! || status=$?
  echo "$status" >"$folder/status"
}

# start NAME ID DESCRIPTION COMMAND...
start() {
  local name=$1 folder=.job/$1 id=$2 description=$3
  shift 3
  if belongs_to "$name" "$id"; then return; fi
  exec 9>"$folder/lock"
  if ! flock --wait 5 9; then
    echo "Another launch has started a job. Run this one again to attach to it." >&2
    exit 1
  fi
  rm -f "$folder/pid" "$folder/status"
  if [ -e "$folder/log" ]; then mv "$folder/log" "$folder/previous.log"; fi
  echo "$description" >"$folder/command"
  echo "$id" >"$folder/id"
  PYTHONUNBUFFERED=1 setsid bash -c "$(declare -f supervise); supervise \"\$@\"" job "$folder" "$@" \
    </dev/null >"$folder/log" 2>&1 &
  exec 9>&-
  while is_running "$name" && [ ! -s "$folder/pid" ]; do sleep 0.1; done
}

# serve ID COMMAND...: starts the server, and fails if it does not come up.
serve() {
  start server "$1" server "${@:2}"
  while is_running server && ((SECONDS < 300)); do
    if grep -q '^Serving' .job/server/log; then return; fi
    sleep 0.1
  done
  echo "TensorFlow's server did not start on $HOSTNAME:" >&2
  tail -n 30 .job/server/log >&2
  exit 1
}

# follow ID: prints the trainer's output until it ends.
follow() {
  belongs_to trainer "$1" || return 0
  flock --shared .job/trainer/lock true >/dev/null 2>&1 &
  tail --lines=200 --follow --sleep-interval=0.2 --pid=$! .job/trainer/log
  wait
}

# stop ID NAME: asks for an end, which lets the trainer save, and insists after five minutes.
stop() {
  local pid group
  if belongs_to "$2" "$1" && is_running "$2"; then
    read -r pid group <".job/$2/pid"
    kill -TERM "$pid" 2>/dev/null || true
    flock --shared --wait 300 ".job/$2/lock" true || kill -KILL -- "-$group"
  fi
}

# server_log ID: what a server that has died printed last.
server_log() {
  if belongs_to server "$1" && ! is_running server; then
    echo "TensorFlow's server ended on $HOSTNAME:"
    tail -n 30 .job/server/log
  fi
}

"$@"
