#!/bin/sh
# Installs sealfed for a server, without torch, into a new virtual environment:
#   deploy/install-server.sh /opt/sealfed
set -eu
target=${1:?Name the folder to install into.}
source=$(cd "$(dirname "$0")/.." && pwd)

"${PYTHON:-python3}" -m venv "$target"
"$target/bin/pip" install --quiet --no-compile --constraint "$source/constraints.txt" \
  --requirement "$source/deploy/server-requirements.txt"
"$target/bin/pip" install --quiet --no-deps "$source"
# Flower brings uv to install the apps that a SuperLink is sent. This server takes no code.
"$target/bin/pip" uninstall --quiet --yes uv
# Compile the modules that a server uses, since a service cannot write here.
"$target/bin/python" -c 'import sealfed.cli, sealfed.runtime.deploy.server'
