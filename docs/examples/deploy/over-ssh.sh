#!/bin/bash
# Usage: over-ssh.sh HOST... -- [OPTIONS] COMMAND...
#
# Runs `trio-replica run` on every host. The first host leads, so the others must know it by that
# name. Each needs bash as its login shell, GNU tail, the current folder at the same path, and
# trio-replica on the PATH that `ssh HOST` gives. sshd needs no change to its settings.
#
# Plain `ssh HOST trio-replica run ...` leaves the job running when the connection drops, since sshd
# signals no command that has no terminal. With `ssh -tt` it sends SIGHUP, but it may take two hours
# to notice a connection that was silently cut. So this script sends each node a heartbeat, and the
# node sends its launcher SIGTERM when that ends.
#
# The job's secret travels on standard input, and shows in no `ps`. Each node keeps its output in
# trio-replica.HOST.log, including what it said after the connection had gone.
hosts=()
while [[ ${1?give the hosts, then --, then the command} != -- ]]; do hosts+=("$1"); shift; done
shift
line=(trio-replica run --rank auto --addr "${hosts[0]}" --nnodes "${#hosts[@]}" "$@")
patience=${PATIENCE:-30}  # whole seconds of silence that end the job

on_node() {
  cd "$1" && read -r TRIO_REPLICA_SECRET || exit
  export TRIO_REPLICA_SECRET PYTHONUNBUFFERED=1
  { while read -r -t "$2"; do :; done; kill -TERM $$; } <&0 &>/dev/null &
  # Output goes through a file, so that a dead connection cannot block or break a last save.
  log=trio-replica.$HOSTNAME.log
  : >"$log" || exit
  tail -c +1 -f --pid=$$ "$log" &
  exec "${@:3}" </dev/null &>>"$log"
}

heartbeat() {
  echo "$secret"
  while [[ -e $running ]] && kill -0 $$ && echo; do sleep 1; done 2>/dev/null
}

secret=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
running=$(mktemp)
trap 'rm "$running"; wait' EXIT  # Stop the heartbeats, and wait while the nodes stop.
for host in "${hosts[@]}"; do
  ssh -T -o BatchMode=yes -o ServerAliveInterval="$patience" -o ServerAliveCountMax=1 "$host" \
    "$(declare -f on_node); on_node ${PWD@Q} ${patience@Q} ${line[*]@Q}" < <(heartbeat) &
done
for _ in "${hosts[@]}"; do wait -n || exit; done
