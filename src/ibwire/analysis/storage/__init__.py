"""Storage I/Os: one model of a command, its data transfers and its completion, for NVMe-oF, NFS, iSER and SRP.

`capsules` are what each SEND says, and `log` keeps them with the tracker's messages. At the end `assembly` joins them
into a row for each I/O, from which `summary`, `findings` and `table` are made. Only `nvme`, `nfs` and `scsi`, which
`protocols` chooses among, know one protocol from another.
"""
