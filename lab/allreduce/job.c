// Usage: job STEPS INTS COMPUTE_MS LATE_RANK LATE_MS STOPPED_RANK STOPPED_STEP. A rank of -1 is none.
// Each step, from 1, sleeps in place of computing, and then sums an array over all ranks.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

// Open MPI calls this while it polls. Guests that spin would take the host's cores from the one that has work.
int sched_yield(void) { return usleep(500); }

int main(int argc, char **argv) {
    if (argc != 8) return 2;
    int steps = atoi(argv[1]), count = atoi(argv[2]), compute_ms = atoi(argv[3]);
    int late_rank = atoi(argv[4]), late_ms = atoi(argv[5]), stopped_rank = atoi(argv[6]), stopped_step = atoi(argv[7]);
    int rank, ranks, *values = malloc(count * sizeof *values);

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Barrier(MPI_COMM_WORLD);
    for (int step = 1; step <= steps; step++) {
        if (rank == stopped_rank && step == stopped_step) {
            puts("end: stopped");
            fflush(stdout);
            for (;;) pause();
        }
        for (int i = 0; i < count; i++) values[i] = rank + 1;
        usleep(1000 * (compute_ms + (rank == late_rank ? late_ms : 0)));
        MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        for (int i = 0; i < count; i++)
            if (values[i] != ranks * (ranks + 1) / 2) MPI_Abort(MPI_COMM_WORLD, 1);
    }
    return MPI_Finalize();
}
