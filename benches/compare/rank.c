// One MPI rank, timed by the method of `crossrep bench`. Usage: rank OP same|fresh BYTES...

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 9 };
static const double BATCH_SECONDS_MIN = 0.02;

typedef enum { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, BROADCAST, OP_COUNT } Op;
static const char *const OP_NAMES[] = {"all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast"};

typedef struct {
    Op op;
    bool is_fresh;
    int rank, size;
    // Elements in one rank's share of the larger buffer.
    int block;
    long inputs;
    float *input, *output;
} Case;

static void fail(const char *cause) {
    fprintf(stderr, "%s\n", cause);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static float value(int rank, long index) { return (float)(index % 8191) * 0.37f + (float)rank * 1.1f; }

static void call(const Case *c) {
    MPI_Comm world = MPI_COMM_WORLD;
    switch (c->op) {
    case ALL_REDUCE: MPI_Allreduce(c->input, c->output, c->block, MPI_FLOAT, MPI_SUM, world); break;
    case ALL_GATHER: MPI_Allgather(c->input, c->block, MPI_FLOAT, c->output, c->block, MPI_FLOAT, world); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(c->input, c->output, c->block, MPI_FLOAT, MPI_SUM, world); break;
    case ALL_TO_ALL: MPI_Alltoall(c->input, c->block, MPI_FLOAT, c->output, c->block, MPI_FLOAT, world); break;
    default: MPI_Bcast(c->output, c->block, MPI_FLOAT, 0, world);
    }
}

static float expected(const Case *c, long index) {
    long own = (long)c->rank * c->block;
    float sum = 0;
    switch (c->op) {
    case ALL_GATHER: return value(index / c->block, index % c->block);
    case ALL_TO_ALL: return value(index / c->block, own + index % c->block);
    case BROADCAST: return value(0, index);
    default:
        for (int from = 0; from < c->size; from++) sum += value(from, c->op == ALL_REDUCE ? index : own + index);
        return sum;
    }
}

// Returns the seconds until every rank has written its input again.
static double rewrite(const Case *c) {
    static volatile float unknown_one = 1;
    double start = MPI_Wtime();
    float one = unknown_one, *input = c->op == BROADCAST ? c->output : c->input;
    for (long index = 0; index < c->inputs; index++) input[index] *= one;
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Wtime() - start;
}

// The slowest rank's seconds, for the calls alone and for the whole batch.
typedef struct {
    double calls, whole;
} Seconds;

static Seconds batch(const Case *c, long calls) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime(), untimed = 0;
    for (long done = 0; done < calls; done++) {
        if (c->is_fresh) untimed += rewrite(c);
        call(c);
    }
    double whole = MPI_Wtime() - start, seconds[] = {whole - untimed, whole};
    MPI_Allreduce(MPI_IN_PLACE, seconds, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return (Seconds){seconds[0], seconds[1]};
}

static int ascending(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static void measure(Case c, long bytes) {
    int blocks = c.op == ALL_REDUCE || c.op == BROADCAST ? 1 : c.size;
    c.block = (bytes / sizeof(float) + blocks - 1) / blocks;
    long whole = (long)c.block * blocks;
    long outputs = c.op == REDUCE_SCATTER ? c.block : whole;
    c.inputs = c.op == ALL_GATHER ? c.block : whole;
    c.input = calloc(c.inputs, sizeof(float));
    c.output = calloc(outputs, sizeof(float));
    if (!c.input || !c.output) fail("out of memory");
    for (long index = 0; index < c.inputs; index++) c.input[index] = value(c.rank, index);
    if (c.op == BROADCAST && c.rank == 0) memcpy(c.output, c.input, whole * sizeof(float));

    batch(&c, 1);
    long calls = 1;
    while (batch(&c, calls).whole < BATCH_SECONDS_MIN) calls *= 2;
    double times[BATCHES];
    for (int index = 0; index < BATCHES; index++) times[index] = batch(&c, calls).calls;
    qsort(times, BATCHES, sizeof *times, ascending);

    // MPI does not fix the order of a sum.
    for (long index = 0; index < outputs; index++) {
        float wanted = expected(&c, index);
        if (!(c.output[index] >= wanted * 0.9999f && c.output[index] <= wanted * 1.0001f)) fail("wrong result");
    }
    if (c.rank == 0) printf("{\"bytes\": %ld, \"time_us\": %f}\n", bytes, times[BATCHES / 2] / calls * 1e6);
    fflush(stdout);
    free(c.input);
    free(c.output);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    Case c = {0};
    MPI_Comm_rank(MPI_COMM_WORLD, &c.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &c.size);
    while (argc > 1 && c.op < OP_COUNT && strcmp(argv[1], OP_NAMES[c.op])) c.op++;
    if (argc < 4 || c.op == OP_COUNT || (strcmp(argv[2], "same") && strcmp(argv[2], "fresh")))
        fail("usage: rank OP same|fresh BYTES...");
    c.is_fresh = !strcmp(argv[2], "fresh");
    for (int index = 3; index < argc; index++) measure(c, atol(argv[index]));
    return MPI_Finalize();
}
