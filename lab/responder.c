/* One RC queue pair that only answers, with one region of memory and one receive posted at offset INBOX.
 *
 * Usage: responder GID PEER_GID PEER_QPN PEER_PSN MTU REGION_SIZE INBOX
 * It prints how to reach it. Then, for each line of input, it prints its new completions and its memory.
 */
#include "verbs.h"

static void connect_to_peer(struct ibv_qp *qp, char **argv)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .port_num = PORT, .qp_access_flags = RIGHTS,
        .dest_qp_num = atoi(argv[3]), .rq_psn = atoi(argv[4]), .max_dest_rd_atomic = 4,
        .path_mtu = IBV_MTU_256 + __builtin_ctz(atoi(argv[5]) / 256),
        .ah_attr = {.is_global = 1, .port_num = PORT,
                    .grh = {.sgid_index = gid_index(qp->context, argv[1]), .hop_limit = 64}},
    };
    MUST(inet_pton(AF_INET6, argv[2], &attr.ah_attr.grh.dgid) == 1);
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
}

static void report(struct ibv_cq *cq, const unsigned char *memory, size_t size)
{
    struct ibv_wc wc;
    while (ibv_poll_cq(cq, 1, &wc) == 1)
        printf("completion %s, %u bytes, immediate %#x\n", ibv_wc_status_str(wc.status), wc.byte_len,
               wc.wc_flags & IBV_WC_WITH_IMM ? ntohl(wc.imm_data) : 0);
    printf("memory ");
    for (size_t i = 0; i < size; i++)
        printf("%02x", memory[i]);
    puts("");
}

int main(int argc, char **argv)
{
    MUST(argc == 8);
    size_t size = atoi(argv[6]), inbox = atoi(argv[7]);
    unsigned char *memory = aligned_alloc(getpagesize(), size);
    MUST(memory);
    memset(memory, 0, size);

    struct ibv_device **devices = ibv_get_device_list(NULL);
    MUST(devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    MUST(context);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 16, NULL, NULL, 0);
    MUST(pd && cq);
    struct ibv_mr *mr = ibv_reg_mr(pd, memory, size, RIGHTS | IBV_ACCESS_LOCAL_WRITE);
    struct ibv_qp *qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
        .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {.max_recv_wr = 1, .max_recv_sge = 1}});
    MUST(mr && qp);
    connect_to_peer(qp, argv);

    struct ibv_sge buffer = {(uintptr_t)memory + inbox, size - inbox, mr->lkey};
    struct ibv_recv_wr receive = {.sg_list = &buffer, .num_sge = 1}, *refused;
    MUST(!ibv_post_recv(qp, &receive, &refused));

    printf("ready %#x %p %#x\n", qp->qp_num, (void *)memory, mr->rkey);
    for (char line[16]; fgets(line, sizeof line, stdin);)
        report(cq, memory, size);
}
