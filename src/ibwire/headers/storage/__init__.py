"""The storage protocols that ride on SENDs: NVMe over Fabrics, NFS over RPC-over-RDMA, iSER and SRP."""
