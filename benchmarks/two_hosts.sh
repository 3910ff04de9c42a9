#!/usr/bin/env bash
# Runs `python -m torch.distributed.run ARGS...` on two hosts made of network namespaces, each with its own /dev/shm and
# its share of the cores. It needs iproute2, and root or user namespaces, and leaves nothing behind.
#
#   benchmarks/two_hosts.sh -m flashcomm bench ops --no-peers
#
#   RATE    limits each direction of the link, such as 1gbit
#   RANKS   the ranks on each host; "1 1" by default
#   PYTHON  the interpreter; .venv's by default
set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin

if [[ ${1:-} != --inside-namespaces ]]; then
  as_root=()
  [[ $EUID == 0 ]] || as_root=(--user --map-root-user)
  exec unshare "${as_root[@]}" --net --pid --fork --kill-child --mount-proc "$BASH" "$0" --inside-namespaces "$@"
fi
shift

python=${PYTHON:-$(dirname "$0")/../.venv/bin/python}
read -ra ranks <<<"${RANKS:-1 1}"
read -ra cpus <<<"$("$python" -c 'import os; print(*sorted(os.sched_getaffinity(0)))')"

mount -t tmpfs tmpfs /run
ip link add eth0 type veth peer name eth1
for host in 0 1; do
  ip netns add "host$host"
  ip link set "eth$host" netns "host$host"
  ip -n "host$host" address add "10.77.0.$((host + 1))/24" dev "eth$host"
  ip -n "host$host" link set "eth$host" up
  ip -n "host$host" link set lo up
  [[ -z ${RATE:-} ]] || tc -n "host$host" qdisc add dev "eth$host" root tbf rate "$RATE" burst 256k latency 50ms
done

launch() {
  local host=$1 half=$((${#cpus[@]} / 2)) own
  own=$(IFS=,; echo "${cpus[*]:host*half:half > 0 ? half : 1}")
  GLOO_SOCKET_IFNAME=eth$host OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} ip netns exec "host$host" taskset -c "$own" \
    bash -c 'mount -t tmpfs tmpfs /dev/shm && exec "$@"' - "$python" -m torch.distributed.run --nnodes 2 \
    --node-rank "$host" --nproc-per-node "${ranks[host]}" --master-addr 10.77.0.1 --master-port 29500 "${@:2}"
}
launch 1 "$@" &
launch 0 "$@"
wait $!
