#!/usr/bin/env bash
# Runs this app on a stock SuperLink and three SuperNodes, all on loopback, and then stops them.
set -euo pipefail
app="$(cd "$(dirname "$0")" && pwd)"
work="$(mktemp -d)"
port="${PORT:-18000}"
export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
trap 'kill $(jobs -p); wait' EXIT

sealfed key "$work/secret.sfed"
FLWR_HOME="$work/link" flower-superlink --insecure --host 127.0.0.1 --port "$port" \
    --disable-runtime-dependency-installation >"$work/link.log" 2>&1 &
for n in 0 1 2; do
    FLWR_HOME="$work/node$n" flower-supernode --insecure --superlink "127.0.0.1:$port" \
        --host 127.0.0.1 --port $((port + 1 + n)) \
        --node-config "partition-id=$n sealfed-key=\"$work/secret.sfed\" sealfed-out=\"$work/model$n.safetensors\"" \
        >"$work/node$n.log" 2>&1 &
done
until (exec 3<>"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do sleep 1; done

mkdir "$work/user"
printf '[superlink]\ndefault = "here"\n[superlink.here]\naddress = "127.0.0.1:%s"\ninsecure = true\n' \
    "$port" >"$work/user/config.toml"
FLWR_HOME="$work/user" flwr run "$app" here --stream
ls "$work"/model*.safetensors
