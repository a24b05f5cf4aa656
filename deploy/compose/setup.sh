#!/bin/sh
# Checks the run that the variables ask for, and leaves its flags, its code, a key and a token in STATE.
# No other service has a variable, so Compose never recreates one because a variable was left out.
set -eu

if ! flock --nonblock "$STATE/live" true; then
  echo "A run is live, and keeps its settings. To change them, first run: docker compose stop"
  exit
fi

if [ -f run.toml ]; then
  export ROLLCAST_CONFIG=run.toml
else
  export ROLLCAST_ENV="${ROLLCAST_ENV:-CartPole-v1}"
  export ROLLCAST_SET="${ROLLCAST_SET:-env.count=32 env.group_size=4 eval.every_steps=50k}"
fi
rollcast config >/dev/null

[ -f "$STATE/run.key" ] || rollcast keygen "$STATE/run.key" >/dev/null
[ -f "$STATE/serve.token" ] || (umask 077 && python -c "import secrets; print(secrets.token_hex())" >"$STATE/serve.token")
mkdir -p "$STATE/code"
chmod -R u+w "$STATE/code"
find "$STATE/code" -mindepth 1 -delete
tar --create --exclude=.git --exclude='.venv*' --exclude=./runs . | tar --extract --directory "$STATE/code"
export -p | grep -E '^export ROLLCAST_(CONFIG|ENV|SET|STEPS|OUT|LOG_FORMAT)=' >"$STATE/flags"
rm -f "$STATE/ended"
