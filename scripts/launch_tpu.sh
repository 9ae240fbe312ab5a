#!/usr/bin/env bash
# Installs this checkout's last commit on every host of a Cloud TPU, and trains there:
#   scripts/launch_tpu.sh NAME ZONE --config=imagenet:resnet50_both --workdir=gs://... \
#     --config.data.path=gs://...
# The job outlives the connection. The same command attaches to it, or resumes it once it has ended.
#   scripts/launch_tpu.sh NAME ZONE --stop
# saves a checkpoint and ends it. See docs/tpu.md.
set -euo pipefail
if [ $# -lt 3 ]; then
  echo "usage: $0 NAME ZONE --config=... --workdir=gs://...   or   $0 NAME ZONE --stop" >&2
  exit 2
fi
name=$1 zone=$2 root=$(dirname "$0")/..
shift 2

engine=tensorflow previous=
for argument in "$@"; do
  case "$previous=$argument" in
    *=--config.runtime.backend=jax | --config.runtime.backend=jax) engine=jax ;;
  esac
  previous=$argument
done

# on WORKERS FUNCTION ARGUMENT...: calls a function of tpu/job.sh there.
on() {
  gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker="$1" \
    --ssh-flag=-oServerAliveInterval=30 \
    --command="$(printf '%q ' bash -c "$(<"$root/scripts/tpu/job.sh")" job.sh "${@:2}")" </dev/null
}

state() { on "$1" state "$2" | sed -n 's/^job: //p'; }

start() {
  local addresses others=() other_workers index servers
  addresses=$(gcloud compute tpus tpu-vm describe "${name#*@}" --zone="$zone" \
    --format='value(networkEndpoints[].ipAddress)')
  IFS=';' read -ra addresses <<<"$addresses"
  for ((index = 1; index < ${#addresses[@]}; index++)); do others+=("$index"); done
  other_workers=$(IFS=, && echo "${others[*]:-}")

  git -C "$root" diff --quiet HEAD || echo "Changes that are not committed stay behind." >&2
  git -C "$root" archive HEAD >"$stage/nlnet-$id.tar"
  gcloud compute tpus tpu-vm scp "$stage/nlnet-$id.tar" "$name:" --zone="$zone" --worker=all
  if [ -n "$other_workers" ]; then on "$other_workers" stop any trainer; fi
  on all prepare "nlnet-$id.tar" "$engine" "${PYTHON:-python3}"

  local train=(".venv-$engine/bin/nlnet" train "$@")
  if [ -z "$other_workers" ]; then
    train=(env TPU_NAME=local "${train[@]}" --config.runtime.strategy=tpu)
  elif [ "$engine" = jax ]; then
    train+=(--config.runtime.strategy=multi_worker)
    on "$other_workers" start trainer "$id" "$description" "${train[@]}"
  else
    # Each host's server owns its chips, and the one trainer must not take them.
    on all serve "$id" .venv-tensorflow/bin/python -m nlnet.runtime.tpu_worker
    servers=$(printf 'grpc://%s:8470,' "${addresses[@]}")
    train=(env "TPU_NAME=${servers%,}" TPU_LOAD_LIBRARY=0 "${train[@]}")
    train+=(--config.runtime.strategy=tpu)
  fi
  # Worker 0 starts last, so a trainer there means that the whole job has started.
  on 0 start trainer "$id" "$description" "${train[@]}"
}

if [ "$*" = --stop ]; then
  on all stop any trainer # first, since it needs the servers to save
  on all stop any server
  echo "No job is running on $name now."
  exit
fi

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
commit=$(git -C "$root" rev-parse --short HEAD)
description=$(printf ' %q' "$@")
description=${description# }

current=$(state 0 any)
read -r condition id running_description <<<"$current"
if [ "$condition" != running ]; then
  id=$commit-$(date +%s)-$$
  start "$@"
elif [ "$running_description" = "$description" ]; then
  echo "Attaching to the running job, of commit ${id%%-*}." >&2
  [ "${id%%-*}" = "$commit" ] || echo "To run commit $commit, end it with --stop first." >&2
else
  echo "$name is running another job: $running_description" >&2
  echo "Give those arguments to attach to it, or end it with --stop." >&2
  exit 1
fi

detach() {
  echo "Detached; the job may still be running. The same command attaches, and --stop ends it." >&2
  exit "$1"
}
trap 'detach 130' INT
while :; do
  on all follow "$id" || sleep 1
  states=$(state all "$id") || detach 255
  [[ $states == *running* ]] || break
done

status=$(sed -n 's/^ended //p' <<<"$states" | sort -n | tail -n 1)
if [ "${status:=1}" != 0 ]; then on all server_log "$id" >&2 || true; fi
on all stop "$id" server || true
exit "$status"
