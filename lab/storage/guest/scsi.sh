# ib_iser and ib_srp against LIO's ib_isert and ib_srpt.
iqn=iqn.2025-01.org.example lun=/dev/sda

disk
store=$config/target/core/iblock_0/disk
put $store control=udev_path=$disk enable=1
trace scsi/scsi_dispatch_cmd_start scsi/scsi_dispatch_cmd_done

share() { mkdir -p "$1/lun/lun_0" && ln -s $store "$1/lun/lun_0/disk"; }

work() {
  await $lun && sleep 1
  load $lun 4
  writes $lun 1 1 && reads $lun 1 1
  writes $lun 256 1 && reads $lun 256 1
  sg_raw $lun 35 00 00 00 00 00 00 00 00 00              # SYNCHRONIZE CACHE
  fails sg_raw -r 512 $lun 28 00 00 02 00 00 00 00 01 00 # READ past the end
  fails sg_raw $lun c7 00 00 00 00 00                    # no such opcode
  fails sg_raw -r 512 $lun 28 00 00 01 00 00 00 00 01 00 # READ where the disk fails
}

iser() {
  group=$config/target/iscsi/$iqn:disk/tpgt_1
  share $group
  put $group/np/$target:3260 iser=1
  put $group attrib/authentication=0 attrib/generate_node_acls=1 attrib/demo_mode_write_protect=0 enable=1

  echo InitiatorName=$iqn:host >/etc/iscsi/initiatorname.iscsi
  touch /etc/iscsi/iscsid.conf
  iscsid
  node="iscsiadm --mode node --targetname $iqn:disk --portal $target:3260 --interface iser"
  $node --op new
  $node --login
  work
  sleep 6 # for a NOP
  $node --logout
}

srp() {
  put $config/target/srpt/discovery_auth rdma_cm_port=5555
  group=$config/target/srpt/0x$(tr -d : </sys/class/infiniband/rxe1/ports/1/gids/0)/tpgt_1
  share $group
  put $group enable=1
  fails srp_login

  allowed=$group/acls/0x0000000000000000$(tr -d : </sys/class/infiniband/rxe0/node_guid)
  mkdir -p $allowed/lun_0
  ln -s $group/lun/lun_0 $allowed/lun_0/disk
  srp_session
  # Without memory registration, each run of pages needs its own descriptor.
  rmmod ib_srp
  modprobe ib_srp register_always=0 never_register=1 cmd_sg_entries=64
  srp_session
}

srp_login() {
  guid=$(sed s/^0x// /sys/module/ib_srpt/parameters/srpt_service_guid)
  put /sys/class/infiniband_srp/srp-rxe0-1 add_target=id_ext=$guid,ioc_guid=$guid,src=$initiator,dest=$target:5555
}

srp_session() {
  srp_login
  work
  echo 1 >/sys/block/sda/device/delete
  for port in /sys/class/srp_remote_ports/*; do echo 1 >"$port/delete"; done
  sleep 2
}
