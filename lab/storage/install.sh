#!/usr/bin/env bash
# Adds the storage drivers, their tools and the runs to the guest whose root is the current folder.
set -euo pipefail
here=$(dirname "$(realpath "$0")")

# These are unpacked beside the root, because installing them would start their daemons on the host.
debs=$(realpath ../storage-debs)
if [ ! -d "$debs" ]; then
  apt-get download -qq nvme-cli libnvme1 libjson-c5 open-iscsi libopeniscsiusr libisns0 nfs-kernel-server rpcbind \
    libwrap0 dmsetup libdevmapper1.02.1 sg3-utils libsgutils2-1.46-2
  for deb in *.deb; do dpkg -x "$deb" "$debs" && rm "$deb"; done
fi
cp "$debs"/{sbin/{dmsetup,iscsiadm,iscsid,rpcbind},usr/sbin/{exportfs,nvme,rpc.mountd},usr/bin/sg_raw} opt
mkdir -p lib tmp mnt run/lock var/lib/nfs/v4recovery etc/iscsi
LD_LIBRARY_PATH=$debs/lib/x86_64-linux-gnu:$debs/usr/lib/x86_64-linux-gnu ldd opt/* |
  awk '$2 == "=>" {print $3}' | sort -u | xargs cp -t lib

ln -s bin sbin # where the kernel looks for modprobe
ln -s ../run var/run
cp /etc/netconfig etc
printf '%s\n' root:x:0:0::/:/bin/sh _rpc:x:1:1::/:/bin/false >etc/passwd
printf 'sunrpc 111/%s rpcbind portmapper\n' tcp udp >etc/services
echo options nvme_core multipath=0 >etc/modprobe.conf
cp -r "$here/guest" lab
echo macvlan crc32c_generic dm-zero dm-delay nvme-rdma nvmet-rdma nfsd nfsv3 nfsv4 rpcrdma \
  sd_mod target_core_iblock ib_iser ib_isert ib_srp ib_srpt >>etc/modules
