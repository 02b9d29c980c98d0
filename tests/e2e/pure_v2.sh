#!/bin/sh
# Runs in the guest, and prints what pure_v2.rs checks.
set -eu
exec 2>&1
cd /tmp

# What systemd makes for a unit with Delegate=yes.
scope=/sys/fs/cgroup/scope
echo '+cpu +memory +pids' >/sys/fs/cgroup/cgroup.subtree_control
mkdir $scope
in_scope() {
    echo 0 >$scope/cgroup.procs
    exec "$TENDER" "$@"
}
cgroups() { find $scope -mindepth 1 -type d | wc -l; }
start_dev() {
    in_scope dev --dir dev --port 0 --http-port 0 --resources cpus=4,mem=4G &
    dev=$!
    until [ -e dev/env ]; do
        kill -0 $dev
        sleep 0.2
    done
    set -a
    . dev/env
    set +a
}

# The default limit for a task is within this, whatever memory the guest has.
echo 20000 >/proc/sys/kernel/threads-max
ulimit -u 10000

mknod nvidia0 c 195 0
mknod nvidia1 c 195 1
start_dev

"$TENDER" run --cpus 0.5 --mem 64M -- sh -c \
    'cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)
     echo limits: $(cat cpu.max memory.max memory.swap.max pids.max)'
"$TENDER" run --mem 32M -- dd if=/dev/zero of=/dev/null bs=128M count=1 || echo "greedy: $?"

probe='denied=$(cat nvidia0 nvidia1 2>&1 | sed -n "s/.*nvidia\(.\).*not permitted/\1/p")
       echo ${TENDER_GPU_UUIDS:-none} denied: $denied'
"$TENDER" run --mem 64M -- sh -c "$probe"
# Each waits for the other, so that they hold different GPUs.
"$TENDER" run --mem 64M --gpus 1 --array 1-2 -- sh -c \
    "$probe"'; touch up$TENDER_TASK_INDEX; until [ -e up1 -a -e up2 ]; do sleep 0.2; done'
job=$("$TENDER" submit --mem 64M --gpus 1 -- sleep 600)
until inside=$("$TENDER" exec $job -- sh -c "$probe" 2>/dev/null); do sleep 0.2; done
echo "$inside" | sed -n 's/^GPU-stand-in-\(.\) denied: \1$/exec opens only the GPU of its job/p'
"$TENDER" cancel $job >/dev/null
"$TENDER" slurm link slurm
slurm/salloc -Q --mem 64M --gres gpu:2 slurm/srun --gpus 1 sh -c "$probe" |
    sed -n 's/^GPU-stand-in-\(.\) denied: \1$/a step opens only its share of the GPUs/p'

kill $dev
wait $dev
echo "cgroups after dev: $(cgroups)"

echo local: $(in_scope run --local --mem 64M --array 1-2 -- sh -c 'echo task $TENDER_TASK_INDEX' | sort)
echo "cgroups after local: $(cgroups)"
echo "processes: $(wc -l <$scope/cgroup.procs)"

# A small machine, whose agent offers more memory than there is.
echo 600M >$scope/memory.max
echo 400 >/proc/sys/kernel/threads-max
rm -r dev
start_dev
"$TENDER" run --mem 1G -- sh -c \
    '[ $TENDER_ATTEMPT = 2 ] || exec dd if=/dev/zero of=/dev/null bs=520M count=1
     echo "attempt 2 after the reserve held"'
# The subshell ends at its first refused fork, and its children stay.
"$TENDER" submit --mem 256M -- sh -c \
    '(while :; do sleep 600 & done); : >full; exec sleep 600' >/dev/null
until [ -e full ]; do sleep 0.2; done
"$TENDER" run --mem 64M -- sh -c 'sleep 0 & sleep 0 & wait; echo "others start beside a fork bomb"'
kill $dev
wait $dev
echo max >$scope/memory.max

# What systemd delegates to a user: since version 252, and before it.
chown -R nobody $scope
for controllers in +cpu -cpu; do
    echo $controllers >/sys/fs/cgroup/cgroup.subtree_control
    limits='cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); echo limits: $(cat cpu.max memory.max)'
    (
        echo 0 >$scope/cgroup.procs
        exec su -p nobody -c 'exec "$TENDER" run --local --cpus 0.5 --mem 64M -- sh -c "$0" 2>&1' "$limits"
    ) | sed "s/^/user $controllers: /"
done
echo "cgroups after a user: $(cgroups)"
