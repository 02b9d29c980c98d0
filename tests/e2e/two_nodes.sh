#!/bin/sh
# Runs in a guest with two NUMA nodes of two CPUs, and prints what pure_v2.rs checks.
set -eu
exec 2>&1
cd /tmp

echo '+cpu +cpuset +memory +pids' >/sys/fs/cgroup/cgroup.subtree_control
in_scope() {
    mkdir /sys/fs/cgroup/$1
    echo 0 >/sys/fs/cgroup/$1/cgroup.procs
    exec "$TENDER" "$@"
}
in_scope dev --dir dev --port 0 --http-port 0 --resources gpus=0 &
dev=$!
until [ -e dev/env ]; do
    kill -0 $dev
    sleep 0.2
done
set -a
. dev/env
NVML_STAND_IN_NUMA=1,0
NVML_STAND_IN_MODELS=first,second
set +a
in_scope agent --name numa --dir agent --allow-root --attribute pins=yes &
agent=$!
until "$TENDER" agents | grep -q 'numa *active'; do
    kill -0 $agent
    sleep 0.2
done

# Prints the job's id, once its process has written its own id and its GPU to the file of that name.
start() {
    name=$1
    shift
    "$TENDER" submit --constraint pins==yes --mem 32M "$@" -- \
        sh -c 'echo $$ ${TENDER_GPU_UUIDS:-} >$0.new; mv $0.new $0; exec sleep 600' $name
    until [ -e $name ]; do sleep 0.2; done
}
cpus() {
    read -r pid _ <$1
    sed -n 's/^Cpus_allowed_list:\s*//p' /proc/$pid/status
}
gpu() { cut -d ' ' -f 2 $1; }

fraction=$(start fraction --cpus 0.5)
echo "a fraction alone: $(cpus fraction)"
first=$(start first --cpus 2 --gpus 1 --gpu-model first)
echo "$(gpu first): $(cpus first)"
echo "the fraction beside it: $(cpus fraction)"
second=$(start second --cpus 1 --gpus 1 --gpu-model second)
echo "$(gpu second): $(cpus second)"
echo "the fraction beside both: $(cpus fraction)"
"$TENDER" cancel $first $second >/dev/null
for job in $first $second; do "$TENDER" wait $job || true; done
echo "the fraction after them: $(cpus fraction)"
"$TENDER" cancel $fraction >/dev/null
"$TENDER" wait $fraction || true

echo "tasks left: $(find /sys/fs/cgroup/agent -name 'task-*' | wc -l)"
kill $agent
kill $dev
wait $dev
