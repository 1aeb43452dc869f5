#!/usr/bin/env bash
# A worker that needs only the proto, grpcurl and jq.
# Usage: grpcurl_worker.sh STUDY COMMAND...   It runs COMMAND... ARM SEED, which prints the reward.
# The command gets the trial's parameters as JSON in QOMAX_PARAMS.
set -euo pipefail
study=$1
shift
export QOMAX_TOKEN=${QOMAX_TOKEN:-}

call_rpc() {
    grpcurl -plaintext -emit-defaults -d @ \
        -import-path "$(dirname "$0")/../proto" -proto qomax/v1/qomax.proto \
        -expand-headers -H 'authorization: Bearer ${QOMAX_TOKEN}' \
        "${QOMAX_ADDRESS:-127.0.0.1:50051}" "qomax.v1.QoMaxService/$1"
}

request=$(jq -n --arg study "$study" --arg worker "$HOSTNAME:$$" '{$study, $worker}')
has_succeeded=false
has_failed=false
outage_start=
response=$(call_rpc NextArm <<<"$request")
until [[ $(jq .finished <<<"$response") == true ]]; do
    if [[ $(jq .wait <<<"$response") == true ]]; then
        if started=$(jq -e .outage.started <<<"$response"); then
            reason=$(jq .outage.reason <<<"$response")
            if [[ $started != "$outage_start" ]]; then
                outage_start=$started
                first_wait_time=$SECONDS
                echo "Waiting during an outage: $reason" >&2
            fi
            # The SDK's timeouts: a command that has never worked is probably broken.
            timeout=$(jq "if $has_succeeded then 3600 elif .hasReward then 30 else 5 end" <<<"$response")
            if $has_failed && ((SECONDS - first_wait_time >= timeout)); then
                echo "Stopped after $timeout s without a reward: $reason" >&2
                exit 1
            fi
        fi
        sleep 1
        response=$(call_rpc NextArm <<<"$request")
        continue
    fi
    IFS=$'\t' read -r id arm seed < <(jq -r '.trials[0] | "\(.id)\t\(.arm)\t\(.seed)"' <<<"$response")
    # Only trials of an arm with a search space have their own parameters.
    params=$(jq -r '[.trials[0].paramsJson, .paramsJson[.trials[0].arm], "{}"] |
        map(select(length > 0))[0]' <<<"$response")

    has_failed=true
    if ! line=$(QOMAX_PARAMS=$params "$@" "$arm" "$seed" | tail -n 1); then
        outcome='{"failure": "the command exited with an error"}'
    elif outcome=$(jq -Re '{reward: tonumber} | select(.reward | isnan or isinfinite | not)' <<<"$line"); then
        has_succeeded=true
        has_failed=false
        outage_start=
    else
        outcome='{"failure": "the command printed no reward"}'
    fi
    # With `next`, the response to a failure includes its outage. A later call may get a probe instead.
    response=$(jq --arg trial_id "$id" --argjson next "$request" \
        '. + {study: $next.study, $trial_id, $next}' <<<"$outcome" | call_rpc Report | jq .next)
done
