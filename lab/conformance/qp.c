/* One RC queue pair that takes commands from its console. Each is a word and hexadecimal numbers.
 *
 * Usage: qp GID PEER_GID
 *   connect PEER_QPN PEER_PSN PSN MTU TIMEOUT      starts afresh, and prints the QPN and each region's address and key
 *   recv LENGTH                                    posts a receive
 *   send OPCODE LENGTH VA R_KEY OPERAND SWAP       posts a request. Byte i of its data is (OPERAND % 256 + i) % 251
 *   poll                                           prints the new completions, each with its buffer
 *   dump VA LENGTH                                 prints memory
 *   sync                                           lets the kernel finish its work
 * The answer to each ends with a line that starts with "done".
 */
#include "../verbs.h"

#include <sys/mman.h>

enum { REGION = 8192, SLOT = 4096, SLOTS = 256, RD_ATOMIC = 4, RNR_TIMER = 14 };
/* IBV_ACCESS_FLUSH_GLOBAL, which older headers lack and older kernels refuse. */
enum { FLUSH_GLOBAL = 1 << 8 };

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mw *window;
/* The first two are the peer's to use. `bindable` lies under the window, and `local` has a slot for each request. */
static struct ibv_mr *open_mr, *read_only, *bindable, *local;
static unsigned slots_used;

static struct ibv_mr *make_region(uintptr_t va, size_t size, unsigned access)
{
    void *memory = mmap((void *)va, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    MUST(memory != MAP_FAILED);
    struct ibv_mr *mr = ibv_reg_mr(pd, memory, size, access | IBV_ACCESS_LOCAL_WRITE);
    if (!mr)
        MUST(mr = ibv_reg_mr(pd, memory, size, (access & ~FLUSH_GLOBAL) | IBV_ACCESS_LOCAL_WRITE));
    return mr;
}

static void print_bytes(const unsigned char *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        printf("%02x", bytes[i]);
}

static void bind_window(void)
{
    MUST(window = ibv_alloc_mw(pd, IBV_MW_TYPE_2));
    struct ibv_send_wr *refused, bind = {
        .opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED,
        .bind_mw = {window, ibv_inc_rkey(window->rkey),
                    {bindable, (uintptr_t)bindable->addr, REGION, IBV_ACCESS_REMOTE_WRITE}}};
    MUST(!ibv_post_send(qp, &bind, &refused));
    struct ibv_wc wc;
    while (!ibv_poll_cq(cq, 1, &wc))
        usleep(1000);
    MUST(wc.status == IBV_WC_SUCCESS);
    window->rkey = bind.bind_mw.rkey;
}

static void connect_to_peer(char **gids, const unsigned long *arg)
{
    if (qp)
        MUST(!ibv_dealloc_mw(window) && !ibv_destroy_qp(qp) && !ibv_destroy_cq(cq));
    memset(open_mr->addr, 0, REGION);
    memset(bindable->addr, 0, REGION);
    MUST(cq = ibv_create_cq(context, SLOTS, NULL, NULL, 0));
    MUST(qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
        .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {SLOTS / 2, SLOTS / 2, 1, 1, 0}}));

    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .port_num = PORT, .qp_access_flags = RIGHTS | FLUSH_GLOBAL,
        .dest_qp_num = arg[0], .rq_psn = arg[1], .sq_psn = arg[2], .timeout = arg[4], .retry_cnt = 7, .rnr_retry = 7,
        .path_mtu = IBV_MTU_256 + __builtin_ctz(arg[3] / 256),
        .max_dest_rd_atomic = RD_ATOMIC, .max_rd_atomic = RD_ATOMIC, .min_rnr_timer = RNR_TIMER,
        .ah_attr = {.is_global = 1, .port_num = PORT,
                    .grh = {.sgid_index = gid_index(context, gids[0]), .hop_limit = 64}},
    };
    MUST(inet_pton(AF_INET6, gids[1], &attr.ah_attr.grh.dgid) == 1);
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                       IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
    bind_window();
    printf("qp %x %x %x %x %p %x %p %x %p %x\n", qp->qp_num, RD_ATOMIC, RNR_TIMER, REGION, open_mr->addr,
           open_mr->rkey, read_only->addr, read_only->rkey, bindable->addr, window->rkey);
}

static struct ibv_sge take_slot(unsigned length)
{
    MUST(length <= SLOT);
    return (struct ibv_sge){(uintptr_t)local->addr + slots_used++ % SLOTS * SLOT, length, local->lkey};
}

static void post_recv(const unsigned long *arg)
{
    struct ibv_sge buffer = take_slot(arg[0]);
    struct ibv_recv_wr *refused, receive = {.wr_id = buffer.addr, .sg_list = &buffer, .num_sge = 1};
    MUST(!ibv_post_recv(qp, &receive, &refused));
}

static void post_send(const unsigned long *arg)
{
    struct ibv_sge buffer = take_slot(arg[1]);
    for (unsigned i = 0; i < buffer.length; i++)
        ((unsigned char *)buffer.addr)[i] = (arg[4] % 256 + i) % 251;
    struct ibv_send_wr *refused, request = {
        .wr_id = buffer.addr, .sg_list = &buffer, .num_sge = !!buffer.length, .opcode = arg[0],
        .send_flags = IBV_SEND_SIGNALED, .imm_data = htonl(arg[4]), .wr.rdma = {arg[2], arg[3]}};
    if (arg[0] == IBV_WR_SEND_WITH_INV)
        request.invalidate_rkey = arg[3];
    if (arg[0] == IBV_WR_ATOMIC_CMP_AND_SWP || arg[0] == IBV_WR_ATOMIC_FETCH_AND_ADD)
        request.wr.atomic = (typeof(request.wr.atomic)){arg[2], arg[4], arg[5], arg[3]};
    MUST(!ibv_post_send(qp, &request, &refused));
}

static void poll_completions(void)
{
    for (struct ibv_wc wc; ibv_poll_cq(cq, 1, &wc) == 1; puts("")) {
        printf("completion %x %x %x %x %x ", wc.status, wc.opcode, wc.byte_len, wc.wc_flags,
               wc.wc_flags & IBV_WC_WITH_IMM ? ntohl(wc.imm_data) : wc.invalidated_rkey);
        if (!wc.status && wc.opcode != IBV_WC_RECV_RDMA_WITH_IMM && wc.opcode > IBV_WC_RDMA_WRITE)
            print_bytes((unsigned char *)wc.wr_id, wc.byte_len);
    }
}

int main(int argc, char **argv)
{
    MUST(argc == 3);
    struct ibv_device **devices = ibv_get_device_list(NULL);
    MUST(devices && devices[0] && (context = ibv_open_device(devices[0])) && (pd = ibv_alloc_pd(context)));
    open_mr = make_region(0x100010000, REGION, RIGHTS | FLUSH_GLOBAL);
    read_only = make_region(0x100020000, REGION, IBV_ACCESS_REMOTE_READ);
    bindable = make_region(0x100030000, REGION, IBV_ACCESS_MW_BIND);
    local = make_region(0x100100000, SLOTS * SLOT, 0);

    puts("done");
    for (char line[200], word[16]; fgets(line, sizeof line, stdin); puts("done")) {
        unsigned long arg[6] = {0};
        MUST(sscanf(line, "%15s %lx %lx %lx %lx %lx %lx", word, arg, arg + 1, arg + 2, arg + 3, arg + 4, arg + 5) > 0);
        if (!strcmp(word, "connect"))
            connect_to_peer(argv + 1, arg);
        else if (!strcmp(word, "recv"))
            post_recv(arg);
        else if (!strcmp(word, "send"))
            post_send(arg);
        else if (!strcmp(word, "poll"))
            poll_completions();
        else if (!strcmp(word, "sync"))
            usleep(1000);
        else if (!strcmp(word, "dump"))
            print_bytes((unsigned char *)arg[0], arg[1]), puts("");
    }
}
