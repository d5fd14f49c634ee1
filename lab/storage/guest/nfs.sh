# The kernel's NFS client against knfsd.
export=/srv/export file=/mnt/quarterly-ledger.dat

mkdir -p $export
mount -t tmpfs -o size=1m tmpfs $export
mkdir $export/archive
for number in $(seq -w 100); do : >$export/archive/invoice-$number.txt; done

mount -t nfsd nfsd /proc/fs/nfsd
touch /var/lib/nfs/etab
rpcbind
exportfs -i -o rw,fsid=0,insecure,no_root_squash $initiator:$export
rpc.mountd --port 20048
put /proc/fs/nfsd nfsv4gracetime=10
echo rdma 20049 >/proc/fs/nfsd/portlist
echo 4 >/proc/fs/nfsd/threads
trace sunrpc/rpc_request nfsd/nfsd_read_done nfsd/nfsd_write_done nfs/nfs_xdr_status nfsd/nfsd_compound_status

# Usage: session PATH OPTIONS
session() {
  mount -t nfs -o "proto=rdma,port=20049,addr=$target,$2" "$target:$1" /mnt
  echo "a short line" >$file
  for kib in 1 4 32 128; do writes $file $kib 2 && reads $file $kib 2; done
  dd if=$file of=/dev/null bs=512 count=2 iflag=direct status=none
  dd if=/dev/zero of=$file bs=64k count=1 conv=notrunc,fsync status=none
  ls /mnt/archive >/dev/null
  fails stat /mnt/missing-one
  fails stat /mnt/missing-two

  # No space, and then a stale handle: the server's side fills the disk, and removes a folder that is in use.
  fails dd if=/dev/zero of=$export/filler bs=64k status=none
  fails writes $file 8 1 1
  rm $export/filler
  mkdir /mnt/removed
  (cd /mnt/removed && rmdir $export/removed && fails stat -f .)

  mv $file $file.old
  rm $file.old
  umount /mnt
  sleep 2
}

v3() { session $export vers=3,nolock,mountproto=tcp,mountport=20048; }
v4() { sleep 11 && session / vers=4.2,clientaddr=$initiator; } # after the grace period
