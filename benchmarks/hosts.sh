#!/usr/bin/env bash
# Runs a command on each of two hosts made of network namespaces, each with its own /dev/shm and its share of the cores.
# It needs iproute2, and root or user namespaces, and leaves nothing behind.
#
#   RATE=1gbit benchmarks/hosts.sh COMMAND ARGS...
#   benchmarks/hosts.sh --beside COMMAND ARGS...    runs it once, and it may then run `ip netns exec host0 ...` itself
#
# The command finds its host's number, 0 or 1, in HOST. The hosts are 10.77.0.1 and 10.77.0.2, each on its own eth0.
# RATE limits each direction of the link. The burst is 16 KB, so that a decode step's messages are shaped too.
# SEGMENT is the most that TCP hands the link at once. The shaper cuts anything larger than its burst into frames, and
# takes a timer interrupt for each on the hosts' own cores; a network card does that work itself. 65536 shows the cost.
set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin

if [[ ${1:-} != --inside-namespaces ]]; then
  as_root=()
  [[ $EUID == 0 ]] || as_root=(--user --map-root-user)
  exec unshare "${as_root[@]}" --net --pid --fork --kill-child --mount-proc "$BASH" "$0" --inside-namespaces "$@"
fi
shift

mapfile -t cpus < <(taskset -cp $$ | sed 's/.*: //' | tr , '\n' | while IFS=- read -r from to; do seq "$from" "${to:-$from}"; done)

mount -t tmpfs tmpfs /run
ip netns add host0
ip netns add host1
ip link add eth0 netns host0 type veth peer name eth0 netns host1
for host in 0 1; do
  ip -n "host$host" address add "10.77.0.$((host + 1))/24" dev eth0
  ip -n "host$host" link set eth0 up gso_max_size "${SEGMENT:-15000}"
  ip -n "host$host" link set lo up
  [[ -z ${RATE:-} ]] || tc -n "host$host" qdisc add dev eth0 root tbf rate "$RATE" burst 16k latency 50ms
done

if [[ $1 == --beside ]]; then
  ip link set lo up
  "${@:2}"
  exit
fi

launch() {
  local host=$1 half=$((${#cpus[@]} / 2)) own
  own=$(IFS=,; echo "${cpus[*]:host*half:half > 0 ? half : 1}")
  HOST=$host GLOO_SOCKET_IFNAME=eth0 OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} ip netns exec "host$host" taskset -c "$own" \
    bash -c 'mount -t tmpfs tmpfs /dev/shm && exec "$@"' - "${@:2}"
}
launch 1 "$@" &
launch 0 "$@"
wait $!
