# Scripts and command lines that are run on both Slurm and Tender, as ann on the quick lab with two GPUs a node.
# For each it prints the stdout, the exit code and the files that it made. Ids are between 1101 and 1999.
# The argument, if there is one, is a part of the names of the cases to run.

wait_for() { until eval "$1"; do sleep 0.05; done; }
finish() { wait_for "[[ -z \$(squeue -h -j $1 -o %i) ]]"; }
started() { wait_for "squeue -h -j $1 -o %t | grep -qx R"; }
accounted() { finish "$1" && wait_for "sacct -nj $1 -o partition | grep -q main && ! sacct -nj $1 -o state | grep -qE 'RUNNING|PENDING'"; }
submit() { j=$(sbatch --parsable "$@"); }
job() { submit "$@" && finish "$j"; }
outcome() { accounted "$j" && sacct -XnPj "$j" -o jobid,state,exitcode; }
show() { for name; do echo "$name=${!name-unset}"; done; }
export -f wait_for finish started accounted submit job outcome show

only=${1-}
same() {
    [[ $1 == *"$only"* ]] || return 0
    local script folder=~/case
    script=$(cat)
    rm -rf $folder && mkdir $folder && cd $folder || exit
    echo "=== $1"
    {
        timeout 200 bash -c "$script" </dev/null
        echo "exit $?"
        find . -type f ! -name '*.sh' | sort | while read -r file; do echo "--- $file" && cat "$file"; done
    } | sed -E ':again; s/[0-9]{4}-[0-9-]{5}T[0-9:]{8}/TIME/g; s/(^|[^0-9])1[1-9]([0-9]{2}|[0-9]{9})($|[^0-9])/\1JOB\3/; t again'
    scancel --me
    wait_for '[[ -z $(squeue -h --me) ]]'
}
# The second argument is words of docs/from-slurm.md that list the difference.
differs() { same "$1 (differs: $2)"; }

same 'sbatch names its job' <<'END'
printf '#!/bin/sh\necho out; echo err >&2\n' >a.sh; sbatch a.sh | tee reply; finish "$(grep -o '[0-9]*' reply)"
END
same 'a script on stdin' <<'END'
job <<<$'#!/bin/bash\nsqueue -hj $SLURM_JOB_ID -o %j'
END
same 'a script is copied, and gets its arguments' <<'END'
printf '#!/bin/sh\nprintf "[%%s]" "$@"; echo $SLURM_JOB_NAME\n' >a.sh; submit -H a.sh 'a b' -n 3 ''; rm a.sh; scontrol release $j; finish $j
END
same 'a script in another language' <<'END'
job <<<$'#!/usr/bin/env python3\n#SBATCH -J py\nimport os; print(os.environ["SLURM_JOB_NAME"])'
END
same 'scripts that are refused' <<'END'
for text in '' 'echo hi\n' '#!/bin/sh\r\necho hi\r\n' '\xef\xbb\xbf#!/bin/sh\n' '#!/bin/sh\n#SBATCH oops\n'; do printf "$text" >a.sh; sbatch a.sh || echo refused; done; sbatch missing.sh
END
same 'values that are refused' <<'END'
for option in --mem=lots --time=soon --nodes=0 --array=3-1 --signal=NOPE --nodelist=n9 -Cnope --open-mode=x; do sbatch $option --wrap true || echo "refused $option"; done
END
differs 'more CPUs than a node has' 'can never fit is refused' <<'END'
sbatch -c 64 --wrap true
END
same 'a job that can never fit' <<'END'
sbatch --gres=gpu:9 --wrap true; echo $?; sbatch --mem=9T --wrap true
END
same 'the forms of a header' <<'END'
job <<'X'
#!/bin/bash

# A comment
#SBATCH --job-name   "two words"   # why
#SBATCH -c2 --mem 1G
##SBATCH --mem=2G
 #SBATCH --mem=3G
#SBATCH --out='o-%x.log'
show SLURM_JOB_NAME SLURM_CPUS_PER_TASK SLURM_MEM_PER_NODE
#SBATCH --mem=4G
X
END
same 'the command line outranks variables, and those the header' <<'END'
printf '#!/bin/sh\n#SBATCH -J header -o %%x.out\ntrue' >a.sh; job a.sh; SBATCH_JOB_NAME=variable job a.sh; SBATCH_JOB_NAME=variable job -J line a.sh
END
same 'units of memory' <<'END'
for size in 100 512M 2G 2048K 1GB 1g; do submit -H --mem=$size --wrap true; squeue -hj $j -o %m; done
END
same 'units of time' <<'END'
for time in 5 5:00 1:30:00 2-0 1-2:30 1-02:03:00 0 UNLIMITED; do submit -H -t $time --wrap true; squeue -hj $j -o '%l %L'; done
END
differs 'seconds in a time limit' 'keeps its seconds' <<'END'
submit -H -t 1:30 --wrap true; squeue -hj $j -o %l
END
same 'the variables of a plain job' <<'END'
job -w n2 -J name <<<$'#!/bin/bash\nshow SLURM_{JOB_ID,JOBID,JOB_NAME,JOB_NODELIST,NODELIST,JOB_NUM_NODES,NNODES,NTASKS,NPROCS,TASKS_PER_NODE,CPUS_ON_NODE,JOB_CPUS_PER_NODE,CPUS_PER_TASK,NODEID,PROCID,LOCALID,GTIDS,SUBMIT_DIR,SUBMIT_HOST,CLUSTER_NAME,JOB_PARTITION,JOB_USER,JOB_UID,JOB_GID,JOB_QOS,ARRAY_TASK_ID,RESTART_COUNT,STEP_ID,GPUS_ON_NODE} SLURMD_NODENAME'
END
same 'the account and the memory that a job has unasked' <<'END'
job <<<$'#!/bin/bash\nshow SLURM_JOB_ACCOUNT SLURM_MEM_PER_{CPU,NODE}'
END
same 'the variables of a job on three nodes' <<'END'
job -N3 --tasks-per-node=2 --mem-per-cpu=100 <<<$'#!/bin/bash\nhostname; show SLURM_{JOB_NODELIST,NNODES,NTASKS,NPROCS,NTASKS_PER_NODE,TASKS_PER_NODE,JOB_CPUS_PER_NODE,CPUS_ON_NODE,MEM_PER_CPU}'
END
same 'nodes with no tasks named' <<'END'
job -N2 <<<$'#!/bin/bash\nshow SLURM_{NTASKS,TASKS_PER_NODE,JOB_CPUS_PER_NODE}; srun echo task'
END
same 'tasks that need several nodes' <<'END'
job -n6 <<<$'#!/bin/bash\nshow SLURM_{NNODES,TASKS_PER_NODE}; srun hostname | sort'
END
differs 'tasks that do not fill their nodes' 'same resources on each of its nodes' <<'END'
job -n5 <<<$'#!/bin/bash\nshow SLURM_{TASKS_PER_NODE,JOB_CPUS_PER_NODE}'
END
same 'more nodes than tasks' <<'END'
job -N3 -n2 --wrap 'echo $SLURM_NNODES'
END
same 'a whole node' <<'END'
job --exclusive --mem=1G <<<$'#!/bin/bash\nshow SLURM_{CPUS_ON_NODE,JOB_CPUS_PER_NODE,TASKS_PER_NODE}; srun echo task'
END
same 'more tasks than CPUs' <<'END'
job -N1 -n4 -O --wrap 'srun printenv SLURM_PROCID | sort'
END
same 'nodes by name' <<'END'
job -w 'n[1,3]' --wrap 'scontrol show hostnames'; job -x 'n[1-2]' --wrap hostname
END
same 'the ways to ask for GPUs' <<'END'
for options in --gres=gpu:2 -G1 --gpus-per-node=2 '-n2 --gpus-per-task=1' '-G1 --cpus-per-gpu=2'; do
    job -o log --open-mode=append $options <<<$'#!/bin/bash\necho $(show CUDA_VISIBLE_DEVICES SLURM_{GPUS,GPUS_ON_NODE,GPUS_PER_NODE,GPUS_PER_TASK,CPUS_ON_NODE})'
done
END
same 'a GPU for each task' <<'END'
job -N1 -n2 --gpus-per-task=1 --wrap 'srun -l printenv CUDA_VISIBLE_DEVICES | sort'
END
same 'all GPUs for every task' <<'END'
job -N1 -n2 --gres=gpu:2 --wrap 'srun -l printenv CUDA_VISIBLE_DEVICES | sort'
END
same 'patterns in the names of files' <<'END'
job -w n1 -J name -o '%x-%u-%N-%n-%t-%j-%%.out' -e '%J.err' --wrap 'echo out; echo err >&2'
END
same 'patterns in an array' <<'END'
job -a 7,12 -o '%A_%a-%3a.out' --wrap 'echo $SLURM_ARRAY_TASK_ID'
END
same 'a file is emptied, or appended to' <<'END'
echo old | tee a >b; job -o a --wrap 'echo new'; job -o b --open-mode=append --wrap 'echo new'
END
differs 'a file in a folder that is not there' 'makes the folders' <<'END'
job -o logs/%j.out --wrap 'echo hi'; outcome
END
same 'the working folder, the input and the umask' <<'END'
mkdir sub; echo text >sub/in; umask 027; job -D sub -i in --wrap 'pwd; cat; umask; echo $SLURM_SUBMIT_DIR'
END
same 'which variables are exported' <<'END'
export A=1 B=2; for export in ALL NONE A A,C=3 ALL,C=3; do job -o log --open-mode=append --export=$export --wrap 'echo "$A|$B|$C"'; done
END
same 'an array and its variables' <<'END'
job -a 1-7:3 <<<$'#!/bin/bash\nshow SLURM_ARRAY_{JOB_ID,TASK_ID,TASK_COUNT,TASK_MIN,TASK_MAX,TASK_STEP}'
END
same 'each element has an id of its own' <<'END'
job -a 0-3 -o /dev/null --wrap 'echo $SLURM_JOB_ID >>ids'; sort -u ids | wc -l; rm ids
END
same 'an array that runs two at once' <<'END'
submit -a 1-6%2 -o /dev/null --wrap 'sleep 100'; wait_for "[[ \$(squeue -hj $j -t R | wc -l) == 2 ]]"; squeue -hj $j -o '%i %t %F %K' | sort; squeue -hrj $j -t PD -o %i
END
same 'a part of an array is cancelled' <<'END'
submit -H -a 1-9 --wrap true; scancel ${j}_2 "${j}_[5-7]"; squeue -hj $j -o %i
END
same 'the outcomes of an array' <<'END'
submit -a 0-2 -o /dev/null --wrap 'exit $SLURM_ARRAY_TASK_ID'; wait_for "sacct -nj $j | grep -c batch | grep -qx 3"; outcome | sort; sacct -XnPj ${j}_1 -o state
END
differs 'an array of jobs on several nodes' 'array of jobs on several nodes' <<'END'
job -a 1-2 -N2 --wrap true
END
same 'sbatch waits' <<'END'
sbatch -QW --wrap 'exit 7'; echo $?; sbatch -QW -a 0-2 -o /dev/null --wrap 'exit $SLURM_ARRAY_TASK_ID'; echo $?; sbatch -QW --wrap 'kill -9 $$'
END
same 'how jobs end' <<'END'
for line in true 'exit 3' 'kill -9 $$'; do submit -o /dev/null --wrap "$line"; outcome; done
END
same 'a time limit' <<'END'
submit -t 0:01 -e /dev/null --wrap 'trap "echo term; exit" TERM; sleep 200 & wait'; outcome
END
differs 'a cancelled job' 'without the user who cancelled' <<'END'
submit -o /dev/null --wrap 'sleep 100'; started $j; scancel $j; outcome
END
differs 'the last line of a cancelled job' 'writes no line' <<'END'
submit -w n1 --wrap 'sleep 100'; started $j; wait_for "[[ -e slurm-$j.out ]]"; scancel $j; finish $j
END
same 'dependencies' <<'END'
submit -H -o /dev/null --wrap 'exit 1'; first=$j
for kind in afterok afternotok afterany; do submit -d $kind:$first -o $kind --wrap 'echo ran'; ids+=" $j"; done
wait_for "[[ \$(squeue -hj $j -o %r) != None ]]"; squeue -hj $j -o '%r %E'; scontrol release $first; for j in $ids; do finish $j; done
END
same 'one job of a name at a time' <<'END'
for n in 1 2 3; do submit -J one -d singleton -o /dev/null --wrap "echo start $n >>log; sleep 0.2; echo end $n >>log"; done; finish $j
END
differs 'a dependency on a start' '`after`, `aftercorr`' <<'END'
submit -H --wrap true; sbatch -d after:$j --wrap true
END
same 'a job that is held or begins later' <<'END'
submit -H --wrap true; squeue -hj $j -o '%T %R'; submit --begin=now+1hour --wrap true; wait_for "[[ \$(squeue -hj $j -o %r) != None ]]"; squeue -hj $j -o '%T %R'
END
same 'a job that waits for resources' <<'END'
submit -N3 -c2 -o /dev/null --wrap 'sleep 100'; started $j; submit --wrap true; wait_for "[[ \$(squeue -hj $j -o %r) != None ]]"; squeue -hj $j -o '%t %R'; srun -I1 true
END
same 'a job requeues itself' <<'END'
submit --open-mode=append -e /dev/null --wrap 'echo "restart $SLURM_RESTART_COUNT of $SLURM_JOB_ID"; [ "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 100; }'
wait_for "grep -qs 'restart 1' slurm-$j.out"; finish $j
END
same 'a job that must not be requeued' <<'END'
submit -o /dev/null --no-requeue --wrap 'sleep 100'; started $j; scontrol requeue $j
END
same 'a signal for the steps, and one for the script' <<'END'
submit <<'X'
#!/bin/bash
trap 'echo script' USR1
srun -u bash -c 'trap "echo step; exit" USR1; touch ready; sleep 100 & wait' &
wait; touch waited; sleep 100 & wait
X
wait_for '[[ -e ready ]]'; scancel $j --signal USR1; wait_for '[[ -e waited ]]'; scancel -b -s USR1 $j; finish $j
END
same 'a signal to the script before its limit' <<'END'
submit -t 1 -e /dev/null --signal=B:USR1@59 --wrap 'trap "echo warned; exit 0" USR1; sleep 100 & wait'; outcome
END
same 'a signal to the steps before the limit' <<'END'
submit -t 1 --signal=USR2@59 --wrap 'srun python3 -c "import signal; signal.signal(12, lambda *_: exit(print(12))); signal.pause()"; echo spared'; outcome
END
same 'the variables of a step' <<'END'
job -N3 -n6 <<'X'
#!/bin/bash
srun true
srun -w 'n[2-3]' -N2 -n4 bash -c 'echo $(show SLURM_{PROCID,LOCALID,NODEID,GTIDS,NTASKS,NNODES,TASKS_PER_NODE,STEP_ID,STEP_NODELIST,STEP_NUM_TASKS,JOB_NODELIST,JOB_ID} SLURMD_NODENAME)' | sort
X
END
same 'tasks in turn on the nodes' <<'END'
srun -N2 -n4 -m cyclic -l printenv SLURM_NODEID | sort
END
same 'srun with no job' <<'END'
srun -N3 -l hostname | sort; srun -J name printenv SLURM_JOB_NAME; srun printenv SLURM_JOB_NAME SLURM_NTASKS PWD
END
same 'the exit code of srun' <<'END'
srun -n2 bash -c 'exit $((SLURM_PROCID * 5))'; echo $?; srun bash -c 'kill -TERM $$'
END
differs 'a program that is not there' 'exits with 127' <<'END'
srun ./missing
END
same 'what srun says of a failed task' <<'END'
srun -Q -w n2 bash -c 'exit 3' 2>&1
END
same 'stdin reaches every task, or one' <<'END'
seq 2 | srun -n2 -l cat | sort; echo one | srun -n2 -l -i 1 cat; echo none | srun -i none cat
END
same 'much output and input' <<'END'
seq 300000 | srun cat | md5sum; srun -n2 seq 50000 | sort -n | md5sum
END
same 'labels' <<'END'
srun -N1 -n11 -O -l printf 'a\nb' | sort | head -n 3
END
same 'the files of a step' <<'END'
job -n2 -o /dev/null --wrap 'srun -o %j_%t.out -e %J.err sh -c "echo \$SLURM_PROCID; echo err >&2"; srun -n1 -o %s.log echo hi'
END
same 'one bad task ends the step' <<'END'
srun -n2 -K bash -c '((SLURM_PROCID)) && exit 3; sleep 100; echo late' || echo failed
END
same 'steps side by side' <<'END'
job -N1 -n2 -e /dev/null --wrap 'for n in 1 2; do srun -n1 --exact sh -c "touch $n; until [ -e $((3 - n)) ]; do sleep 0.1; done" & done; wait; echo met'
END
same 'a step waits for its CPUs' <<'END'
job -e /dev/null --wrap 'srun sh -c "touch ready; sleep 0.5; echo first" & until [ -e ready ]; do sleep 0.1; done; srun echo second; wait'
END
same 'a step that asks for too much' <<'END'
job -e /dev/null --wrap 'srun -n2 true; echo $?; srun -N2 true; echo $?; srun -G1 true; echo $?'
END
same 'a step in a running job' <<'END'
submit -w n3 -o /dev/null --wrap 'srun sleep 100'; started $j; srun --jobid $j --overlap hostname; srun --jobid 999999 true
END
same 'the variables and the folder of a step' <<'END'
mkdir sub; A=1 srun --export=ALL,B=2,C=3 -D sub sh -c 'echo $A$B$C; pwd'; A=1 srun --export=NONE /bin/sh -c 'echo "[$A]"'
END
same 'a terminal' <<'END'
script -qec 'srun --pty sh -c "test -t 0 && test -t 1 && exit 4"' /dev/null >&2
END
same 'salloc' <<'END'
salloc -N2 -w 'n[1-2]' bash -c 'hostname; show SLURM_{JOB_ID,NNODES,JOB_NODELIST}; srun hostname | sort; exit 6'
END
same 'salloc with no shell' <<'END'
salloc --no-shell -J kept -w n1; j=$(squeue -hn kept -o %i); srun --jobid $j hostname; squeue -hj $j -o %T
END
same 'a job submits a job' <<'END'
job -o outer --wrap 'sbatch -W -o inner -J inner --wrap "echo \$SLURM_JOB_NAME \$USER"'
END
same 'squeue as it is' <<'END'
submit -H -J a-rather-long-name -N2 -t 90 --wrap true; squeue --me; squeue -l -u ann | tail -n +2
END
same 'the formats of squeue' <<'END'
submit -H -J name -n2 -t 90 --mem=1G --comment='a b' --wrap true
squeue -j $j -o '%.8i|%6j|%3T|%u %P %q %a %C %D %k %l %M %N %V %S %Z end'; squeue -j $j -O jobid:8,name,state:.9,numcpus
END
same 'the filters of squeue' <<'END'
for name in b a c; do submit -H -J $name --wrap true; done; squeue -hn a,c -S -j -o %j; squeue -h --me -t R; squeue -h -u bob; squeue -j 999999
END
same 'the filters of scancel' <<'END'
for name in a b; do submit -H -J $name --wrap true; done; scancel -n a; squeue -h --me -o %j; scancel -u ann -t PD; squeue -h --me; scancel 999999; echo $?; scancel
END
same 'sacct as it is' <<'END'
submit -J a-rather-long-name -o /dev/null --wrap 'exit 2'; accounted $j; sacct -j $j; sacct -bj $j
END
same 'the formats of sacct' <<'END'
submit -w n2 -c2 -t 10 --mem=1G -o /dev/null --wrap true; accounted $j
sacct -Xj $j -o jobid,user,nodelist%-6,state%20,timelimit,reqmem,ncpus,nnodes,submit,start,end; sacct -Xpj $j --format=JobID,QOS; sacct -o nope
END
differs 'steps in sacct' 'no rows for steps' <<'END'
submit -o /dev/null --wrap 'srun true'; accounted $j; sacct -nPj $j -o jobid
END
same 'sinfo' <<'END'
sinfo; sinfo -s; sinfo -N; sinfo -o '%P %D %c %G %C %l'; sinfo -hO nodelist,statelong; sinfo --format %P --noconvert
END
same 'sinfo of busy nodes' <<'END'
submit -w n1 -c2 -o /dev/null --wrap 'sleep 100'; started $j; submit -w n2 -o /dev/null --wrap 'sleep 100'; started $j; sinfo -hN -o '%N %t %C'; sinfo -ht idle -o %N
END
same 'lists of hosts' <<'END'
scontrol show hostnames 'n[08-10,7],m1,r[1-2]x[1-2]'; scontrol show hostlist n1,n2,n3,n05,m; scontrol show hostlistsorted n3,n1,n2
END
same 'scontrol shows and changes a job' <<'END'
submit -H -t 10 -o out-%j --wrap true; scontrol update JobId=$j JobName=new TimeLimit=5
scontrol show job $j | grep -oE '\b(JobId|JobName|JobState|Reason|TimeLimit|Partition|NumCPUs|WorkDir|StdOut)=[^ ]*'; scontrol show job 999999
END
same 'only the owner may' <<'END'
j=$(squeue -hu admin -o %i | head -n 1); scancel $j; scontrol release $j; echo $?; squeue -hj $j -o %T
END
differs 'a heterogeneous job' 'Heterogeneous jobs' <<'END'
sbatch -H <<<$'#!/bin/sh\n#SBATCH -n1\n#SBATCH hetjob\n#SBATCH -n1\ntrue'
END
same 'what Nextflow runs' <<'END'
cat >run.sh <<X
#!/bin/bash
#SBATCH -J nf-hello_(1)
#SBATCH -o $PWD/command.log
#SBATCH --no-requeue
#SBATCH --signal B:USR2@30
#SBATCH -c 2
#SBATCH -t 01:00:00
#SBATCH --mem 1024M
#SBATCH -p main
echo out; echo err >&2; until [ -e go ]; do sleep 0.1; done
X
j=$(sbatch run.sh | grep -o '[0-9]*'); status() { squeue --noheader -o '%i %t' -t all -p main -u ann | grep "^$j "; }
started $j; status; touch go; finish $j; status; j=$(sbatch -H run.sh | grep -o '[0-9]*'); status; scancel $j; status
END
same "Nextflow's arrays" <<'END'
submit <<<$'#!/bin/bash\n#SBATCH --array 0-1\n#SBATCH -o /dev/null\n#SBATCH --mem-per-cpu 100M\necho >$SLURM_ARRAY_TASK_ID'; finish $j; squeue --noheader -o '%i %t' -t all -u ann | grep "^${j}_" | sort
END
same 'what batchspawner runs' <<'END'
export JUPYTERHUB_API_TOKEN=token OTHER=x; submit <<X
#!/bin/bash
#SBATCH --output=$PWD/jupyterhub_slurmspawner_%j.log
#SBATCH --error=/dev/null
#SBATCH --job-name=spawner-jupyterhub
#SBATCH --chdir=$PWD
#SBATCH --export=PATH,JUPYTERHUB_API_TOKEN
#SBATCH --get-user-env=L
#SBATCH --nodelist=n2 --time=8:00:00 --mem=1gb --gres=gpu:1 --cpus-per-task=2
set -euo pipefail
trap 'echo SIGTERM received' TERM
srun sh -c 'echo "\$JUPYTERHUB_API_TOKEN [\$OTHER]"; exec sleep 100'
X
wait_for 'grep -qs token *.log'; squeue -h -j $j -o '%T %B'; scancel $j; finish $j; squeue -h -j $j -o '%T %B'
END
same 'what submitit and Snakemake ask' <<'END'
submit -H -a 0-3%2 -J uuid --wrap true; wait_for "sacct -nj $j | grep -q PENDING"; sacct -o JobID,State,NodeList --parsable2 -j $j
submit -J uuid2 -o /dev/null --wrap false; accounted $j; sacct -X --parsable2 --clusters all --noheader --format=JobIdRaw,State --starttime "$(date +%F)T00:00" --endtime now --name uuid2 | tail -n 1
sacctmgr -n -s list user ann format=account%256 | xargs; sshare -U --format Account%256 --noheader | xargs; sinfo -o %P
END
same 'what simple-slurm and nemo-run ask' <<'END'
submit -H -t 5 --wrap true; squeue --me -o '"%i","%j","%t","%M","%L","%D","%C","%m","%b","%R"'; squeue --start --noheader -j $j -o '%i|%S|%T'
END
