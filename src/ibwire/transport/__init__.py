"""The rules of the RDMA transport: PSN arithmetic, and packets put together into messages."""
