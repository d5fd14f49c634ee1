#!/usr/bin/env bash
# Usage: build.sh FOLDER KERNEL [SCRIPT]. Makes the guest's vmlinuz and initrd there. The kernel of the Debian
# metapackage KERNEL is unpacked, never installed. SCRIPT, an absolute path, is run in the guest's root to add files to
# it, and names to etc/modules.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
here=$(dirname "$(realpath "$0")")
mkdir -p "$1"
cd "$1"

package=$(apt-cache depends "$2" | awk '/Depends: linux-image/ && !seen++ {print $2}')
release=${package#linux-image-}
modules=lib/modules/$release
if [ ! -e "debs/$modules/modules.dep" ]; then
  apt-get download -qq "$package" busybox-static
  for deb in "$package"_*.deb busybox-static_*.deb; do dpkg -x "$deb" debs && rm "$deb"; done
  depmod -b debs "$release"
fi
cp "debs/boot/vmlinuz-$release" vmlinuz

root=$(mktemp -d "$PWD/root.XXXXXX")
trap 'rm -rf "$root"' EXIT
mkdir -p "$root"/{bin,dev,etc,opt,proc,sys}
cp debs/bin/busybox "$root/bin"
cp "$here/init" "$root"

# rdma_rxe asks for its CRC by name, so modprobe does not know that it needs crc32_generic.
echo virtio_pci virtio_net crc32_generic rdma_rxe >"$root/etc/modules"
if [ "${3-}" ]; then (cd "$root" && "$3"); fi
xargs modprobe -d debs -S "$release" --show-depends -a <"$root/etc/modules" |
  awk '$1 == "insmod" {sub(/.*debs\//, "", $2); print $2}' | sort -u | (cd debs && cpio --quiet -pd "$root")
cp "debs/$modules"/modules.{order,builtin,builtin.modinfo} "$root/$modules"
depmod -b "$root" "$release"

gcc -O1 -Wall -Wextra -o "$root/opt/responder" "$here/responder.c" -libverbs
cp "$(command -v ip)" "$(command -v rdma)" "$root/opt"
{
  ls /usr/lib/x86_64-linux-gnu/libibverbs/librxe-*.so /etc/libibverbs.d/rxe.driver
  ldd "$root"/opt/* | awk '/^\t/' | grep -oE '/lib[^ ]*'
} | sort -u | cpio --quiet -pduL "$root"

(cd "$root" && find . | cpio --quiet -o -H newc -R 0:0) >initrd
