#!/usr/bin/env bash
# Runs `nlnet train` on several hosts over ssh, with either engine:
#   scripts/launch_hosts.sh HOST,HOST,... --config=... --workdir=...
# Every host needs nlnet, the data and the same run directory. NLNET names the command there, and
# PORT the first of the ports used. Ctrl-C saves and stops; a second one does not wait.
set -euo pipefail
if [ $# -lt 2 ]; then
  echo "usage: $0 HOST,HOST,... --config=... --workdir=..." >&2
  exit 2
fi
IFS=, read -ra hosts <<<"$1"
shift

port=${PORT:-23456}
addresses=()
for index in "${!hosts[@]}"; do
  addresses+=("${hosts[index]#*@}:$((port + index))")
done
workers=$(printf '"%s",' "${addresses[@]}")

running=$(mktemp)
trap 'rm -f "$running"' EXIT

# A host's keyboard, which presses Ctrl-C when the run should stop. Ending ssh would not let it save.
keyboard() {
  trap '' INT TERM
  while [ -e "$running" ] && kill -0 $$ 2>/dev/null; do sleep 0.2; done
  printf '\003' 2>/dev/null
}

processes=()
for index in "${!hosts[@]}"; do
  command=$(printf '%q ' env \
    "TF_CONFIG={\"cluster\": {\"worker\": [${workers%,}]}, \"task\": {\"type\": \"worker\", \"index\": $index}}" \
    "JAX_COORDINATOR_ADDRESS=${addresses[0]}" "JAX_NUM_PROCESSES=${#hosts[@]}" "JAX_PROCESS_ID=$index" \
    "${NLNET:-nlnet}" train "$@" --config.runtime.strategy=multi_worker)
  # With a terminal, the trainer ends when its connection does.
  ssh -tt "${hosts[index]}" "$command" < <(keyboard) &
  processes+=($!)
done
trap 'rm "$running" 2>/dev/null || kill "${processes[@]}" 2>/dev/null || true' INT TERM

status=0
for process in "${processes[@]}"; do
  while kill -0 "$process" 2>/dev/null; do wait "$process" || true; done # A signal ends a wait.
  wait "$process" || status=$?
done
exit "$status"
