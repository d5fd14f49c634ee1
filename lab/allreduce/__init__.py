"""Open MPI's ring all-reduce on three Soft-RoCE guests. See pcaps/README.md."""
