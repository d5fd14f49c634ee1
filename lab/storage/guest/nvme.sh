# nvme-rdma against nvmet-rdma.
nqn=nqn.2025-01.org.example namespace=/dev/nvme0n1 controller=/sys/class/nvme/nvme0

disk
subsystem=$config/nvmet/subsystems/$nqn:disk
put $subsystem attr_allow_any_host=1 attr_serial=EXAMPLE0001
put $subsystem/namespaces/1 device_path=$disk enable=1
put $config/nvmet/ports/1 addr_trtype=rdma addr_adrfam=ipv4 addr_traddr=$target addr_trsvcid=4420
ln -s $subsystem $config/nvmet/ports/1/subsystems
trace nvme/nvme_setup_cmd nvme/nvme_complete_rq nvmet/nvmet_req_init

request() {
  local path=transport=rdma,host_traddr=$initiator,traddr=$target,trsvcid=4420
  echo "$path,hostnqn=$nqn:host,queue_size=32,ctrl_loss_tmo=0,nqn=$nqn:$1,keep_alive_tmo=$2" >/dev/nvme-fabrics
}
connect() { request disk "$1" && await $namespace && sleep 1; }
disconnect() { echo 1 >$controller/delete_controller; }

busy() {
  connect 5
  load $namespace 16
  nvme flush $namespace
  sleep 6
  disconnect
}

errors() {
  # Past its end, a file has a status of its own. A block device gives Internal Error, as for any failure.
  truncate -s 1M /tmp/file
  put $subsystem/namespaces/2 device_path=/tmp/file buffered_io=1 enable=1
  fails request unknown 5
  connect 5
  writes $namespace 4 1
  reads $namespace 16 1
  fails nvme io-passthru /dev/nvme0n2 --namespace-id 2 --opcode 2 --read --data-len 4096 --cdw10 256
  fails nvme io-passthru $namespace --namespace-id 1 --opcode 0x7c
  fails nvme get-log /dev/nvme0 --log-id 0x6f --log-len 512
  fails reads $namespace 4 1 32
  fails writes $namespace 16 1 32
  reads $namespace 4 1 33
  reads $namespace 4 1
  disconnect
}

lossy() {
  connect 30
  load $namespace 8
  sleep 4 # so that the next command is lost, with no packet behind it to cause a NAK
  reads $namespace 4 2
  disconnect
}

gone() {
  connect 5
  load $namespace 4
  sleep 3
  # The slow part of the disk keeps these open until the target's link is down.
  reads $namespace 4 1 33 &
  reads $namespace 16 1 33 &
  writes $namespace 16 1 33 &
  sleep 0.3
  /opt/ip link set target down
  writes $namespace 4 1 &
  wait
  while [ -e $controller ]; do sleep 1; done
}
