#!/usr/bin/env bash
# Adds the verbs program to the guest whose root is the current folder.
set -euo pipefail
gcc -O1 -Wall -Wextra -o opt/qp "$(dirname "$(realpath "$0")")/qp.c" -libverbs
