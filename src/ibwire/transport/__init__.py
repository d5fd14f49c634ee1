"""The rules of the RDMA transport: PSN arithmetic, opcodes, and the reassembly of packets into messages."""
