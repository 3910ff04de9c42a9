#!/usr/bin/env bash
# Runs `python -m torch.distributed.run ARGS...` on the two hosts of hosts.sh.
#
#   benchmarks/two_hosts.sh -m flashcomm bench ops --no-peers
#
#   RATE    limits each direction of the link, such as 1gbit
#   RANKS   the ranks on each host; "1 1" by default
#   PYTHON  the interpreter; .venv's by default
set -euo pipefail
here=$(dirname "$0")
export PYTHON=${PYTHON:-$here/../.venv/bin/python} RANKS=${RANKS:-1 1}
exec "$here/hosts.sh" bash -c 'read -ra ranks <<<"$RANKS"
  exec "$PYTHON" -m torch.distributed.run --nnodes 2 --node-rank "$HOST" --nproc-per-node "${ranks[HOST]}" \
    --master-addr 10.77.0.1 --master-port 29500 "$@"' - "$@"
