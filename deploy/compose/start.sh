#!/bin/sh
# Starts a service with what setup.sh left in STATE. All but `serve` end once the learner has.
set -eu
. "$STATE/flags"
export ROLLCAST_KEY="$STATE/run.key"
cd "$STATE/code"

case $1 in
  learner)
    exec 9>"$STATE/live"
    flock 9
    rm -f "$STATE/ended"
    exec rollcast supervise --mark "$STATE/ended" -- "$@"
    ;;
  serve) # it outlives the run, and takes none of its settings
    unset ROLLCAST_CONFIG ROLLCAST_SET
    echo "waiting for the run's first policy" >&2
    until [ -f "$ROLLCAST_OUT/policies/last.safetensors" ]; do sleep 1; done
    exec rollcast "$@" "$ROLLCAST_OUT" --token "$STATE/serve.token" --trust
    ;;
  eval) set -- "$@" "$ROLLCAST_OUT" --trust ;; # the code was named to the learner, in another container
esac
exec rollcast supervise -- "$@" --stay --until "$STATE/ended" --patience 2m
