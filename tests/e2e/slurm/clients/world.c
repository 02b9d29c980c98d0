// Prints the size of the world, and how many hosts its ranks are on. With an argument, its last rank aborts.
#include <mpi.h>
#include <stdio.h>

int main(int count, char **arguments) {
    int rank, size, local, hosts;
    MPI_Comm host;
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (count > 1 && rank == size - 1) MPI_Abort(MPI_COMM_WORLD, 3);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &local);
    int is_first = local == 0;
    MPI_Allreduce(&is_first, &hosts, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("%d ranks on %d hosts\n", size, hosts);
    return MPI_Finalize();
}
