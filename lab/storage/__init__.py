"""NVMe-oF, NFS, iSER and SRP between Linux's own initiators and targets. See pcaps/README.md."""
