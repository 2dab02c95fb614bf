#!/usr/bin/env bash
# A worker for a kind of task that the host defines: a pretend deployment of STEPS steps.
# It prints the task's id, then works. It needs grpcurl and jq.
set -euo pipefail

address=${1:?usage: external-task.sh HOST:PORT [STEPS]}
steps=${2:-3}
SIDEWORK_TOKEN=${SIDEWORK_TOKEN:-$(sidework token)}
export SIDEWORK_TOKEN

call() {
  # shellcheck disable=SC2016 # grpcurl expands it, which keeps the token out of the process list.
  grpcurl -plaintext -expand-headers -H 'authorization: Bearer ${SIDEWORK_TOKEN}' -d "$2" "$address" "sidework.v1.$1"
}

started=$(call TaskService/StartTask '{"description": "Deploy the site", "external": {"kind": "deploy", "lease": "30s"}}')
claim=$(jq '{task_id: .task.taskId, epoch}' <<<"$started")
jq -r .task_id <<<"$claim"

# Every worker call names the task and the epoch of the claim.
report() {
  call "WorkerService/$1" "$(jq --argjson fields "$2" '. + $fields' <<<"$claim")"
}

settle() {
  report SettleTask "{\"outcome\": \"WORK_OUTCOME_$1\"}" >/dev/null
}

for ((step = 1; step <= steps; step++)); do
  # Renewing keeps the lease alive, and the answer says whether a stop has been asked for.
  stop=$(report RenewClaim "{\"activity\": \"step $step of $steps\"}" | jq -r '.stop // empty')
  if [[ -n $stop ]]; then
    settle STOPPED
    exit
  fi
  sleep 0.2 # The real work goes here.
  report AppendOutput "{\"data\": \"$(echo "step $step done" | base64)\"}" >/dev/null
done
settle SUCCEEDED
