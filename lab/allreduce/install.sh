#!/usr/bin/env bash
# Adds Open MPI, UCX and the job to the guest whose root is the current folder.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
lib=/usr/lib/x86_64-linux-gnu

mpicc -O1 -Wall -Wextra -rdynamic -o opt/job "$here/job.c"
mkdir -p tmp root
echo root:x:0:0::/root:/bin/sh >etc/passwd
# mpirun's stand-in for ssh.
printf '#!/bin/sh\nhost=$1\nshift\necho "$*" | nc "$host" 514\n' >bin/remote
chmod +x bin/remote

mapfile -t files < <(
  find /usr/bin/{orterun,orted} /etc/openmpi /usr/share/openmpi $lib/{openmpi/lib/openmpi3,ucx,pmix2/lib/pmix} \
    $lib/libgcc_s.so.1 ! -type d | grep -vE 'ofi|psm'
)
{
  printf '%s\n' "${files[@]}"
  { ldd "${files[@]}" 2>/dev/null || true; } | awk '/^\t/' | grep -oE ' /[^ ]*' | tr -d ' '
} | sort -u | cpio --quiet -pdL .
