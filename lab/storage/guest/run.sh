# Usage: run.sh PROTOCOL RUN. Sets up both ends, and calls the function RUN of PROTOCOL.sh.
set -e
export PATH=/bin:/opt
initiator=192.0.2.1 target=192.0.2.2
config=/sys/kernel/config tracing=/sys/kernel/tracing

# Usage: put FOLDER NAME=VALUE... Makes the folder, and writes each value to the file of that name.
put() {
  local folder=$1 pair
  shift
  mkdir -p "$folder"
  for pair; do echo -n "${pair#*=}" >"$folder/${pair%%=*}"; done
}

trace() { for event; do echo 1 >"$tracing/events/$event/enable"; done; }
await() { until [ -e "$1" ]; do sleep 0.2; done; }
fails() { if "$@"; then echo "did not fail: $*" && exit 1; fi; }

# Usage: reads|writes FILE KIB COUNT [OFFSET_MIB]. One I/O at a time, past the page cache.
reads() { dd if="$1" of=/dev/null bs="$2k" count="$3" skip=$((${4:-0} * 1024 / $2)) iflag=direct status=none; }
writes() {
  dd if=/dev/zero of="$1" bs="$2k" count="$3" seek=$((${4:-0} * 1024 / $2)) oflag=direct conv=notrunc status=none
}

# Usage: load DISK COUNT. Eight processes at once, each on its own MiB.
load() {
  local offset=0 jobs= job
  for job in 4:$(($2 * 4)) 8:$(($2 * 2)) 16:$2 64:$(($2 / 4)); do
    offset=$((offset + 2))
    writes "$1" "${job%:*}" "${job#*:}" $offset &
    jobs="$jobs $!"
    reads "$1" "${job%:*}" "${job#*:}" $((offset + 1)) &
    jobs="$jobs $!"
  done
  for job in $jobs; do wait "$job"; done
}

# The targets' disk has 64 MiB of zeros. Its MiB number 32 fails, and number 33 takes 500 ms.
disk() {
  echo '0 2048 zero' | dmsetup create --noudevsync zero
  printf '%s\n' '0 65536 zero' '65536 2048 error' '67584 2048 delay /dev/dm-0 0 500' '69632 61440 zero' |
    dmsetup create --noudevsync disk
}
disk=/dev/dm-1

hostname lab
mount -t configfs configfs $config
mount -t tracefs tracefs $tracing
echo 8192 >$tracing/buffer_size_kb
echo 0 >$tracing/options/context-info

# Each end has an interface on top of eth0, whose frames the host sends back. Both addresses are local, so rules
# route each one out of the other's interface.
rdma link delete rxe0
echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
/opt/ip -batch - <<END
address flush eth0
link set lo up
link add initiator link eth0 address 02:00:00:00:00:01 up type macvlan mode vepa
link add target link eth0 address 02:00:00:00:00:02 up type macvlan mode vepa
address add $initiator dev initiator
address add $target dev target
neighbour add $target lladdr 02:00:00:00:00:02 dev initiator
neighbour add $initiator lladdr 02:00:00:00:00:01 dev target
route add $target dev initiator src $initiator table 1
route add $initiator dev target src $target table 1
rule add priority 1 iif initiator to $initiator lookup local
rule add priority 2 iif target to $target lookup local
rule add priority 3 lookup 1
rule add priority 4 lookup local
rule delete priority 0
END
rdma link add rxe0 type rxe netdev initiator
rdma link add rxe1 type rxe netdev target

. "/lab/$1.sh"
"$2"
