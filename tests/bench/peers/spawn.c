/* spawn TASKS SLOTS: runs /bin/true TASKS times, SLOTS at once. */
#include <spawn.h>
#include <stdlib.h>
#include <sys/wait.h>

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    char *args[] = {"/bin/true", NULL};
    int left = atoi(argv[1]), slots = atoi(argv[2]), running = 0, status;
    for (pid_t pid; left || running;)
        if (left && running < slots) {
            if (posix_spawn(&pid, args[0], NULL, NULL, args, args + 1)) return 1;
            left--, running++;
        } else if (wait(&status) < 0 || status) return 1;
        else running--;
}
