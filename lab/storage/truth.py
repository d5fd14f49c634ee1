"""Reduce the guest kernel's trace to counts. pcaps/README.md says what each covers."""

import re
from collections import Counter
from collections.abc import Iterable

Counts = dict[str, Counter[str]]

_SECTOR = 512
_NVME_BLOCK = {"1": _SECTOR, "2": 4096}  # by namespace
_NVME_MADE_BY_HOST = {0x370, 0x371}  # for a command that got no completion


def nvme(trace: str) -> Counts:
    names = re.findall(r"nvme_setup_cmd: .* cmd=\((?:nvme_(?:cmd|admin|fabrics_type)_)?(\w+)", trace)
    # The host's driver sends this one without tracing it.
    names += re.findall(r"nvmet_req_init: .*nvme_admin_(async_event)", trace)
    moves = re.findall(r"nvme_setup_cmd: .* nsid=(\d+), .*nvme_cmd_(read|write) slba=\d+, len=(\d+)", trace)
    statuses = [int(status, 16) for status in re.findall(r"nvme_complete_rq: .* status=(\w+)", trace)]
    return {
        "commands": Counter(names),
        "bytes": _sums((way, (int(last) + 1) * _NVME_BLOCK[namespace]) for namespace, way, last in moves),
        "statuses": Counter(f"{status:#06x}" for status in statuses if status not in _NVME_MADE_BY_HOST),
    }


def scsi(trace: str) -> Counts:
    moves = re.findall(r"scsi_dispatch_cmd_start: .* cmnd=\((READ|WRITE)_\d+ lba=\d+ txlen=(\d+)", trace)
    return {
        "commands": Counter(re.findall(r"scsi_dispatch_cmd_start: .* cmnd=\((\w+)", trace)),
        "bytes": _sums((way.lower(), int(blocks) * _SECTOR) for way, blocks in moves),
        "statuses": Counter(re.findall(r"scsi_dispatch_cmd_done: .* status=SAM_STAT_(\w+)", trace)),
    }


def nfs3(trace: str) -> Counts:
    calls = re.findall(r"rpc_request: \S+ nfs(acl)?v3 (\w+)", trace)
    errors = re.findall(r"nfs_xdr_status: .* error=-(\d+)", trace)
    return _nfs(trace, [f"ACL_{name}" if acl else name for acl, name in calls], errors)


def nfs4(trace: str) -> Counts:
    results = re.findall(r"nfsd_compound_status: \S+ OP_(\w+) status=(\d+)", trace)
    errors = [status for _, status in results if status != "0"]
    counts = _nfs(trace, re.findall(r"rpc_request: \S+ nfsv4 (\w+)", trace), errors)
    return counts | {"operations": Counter(name for name, _ in results)}


def _nfs(trace: str, calls: list[str], errors: list[str]) -> Counts:
    moves = re.findall(r"nfsd_(read|write)_done: .* len=(\d+)", trace)
    return {
        "commands": Counter(calls),
        "bytes": _sums((way, int(size)) for way, size in moves),
        "statuses": Counter(errors + ["0"] * (len(calls) - len(errors))),
    }


def _sums(sizes: Iterable[tuple[str, int]]) -> Counter[str]:
    sums = Counter[str]()
    for way, size in sizes:
        sums[way] += size
    return sums
