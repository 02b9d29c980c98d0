# Runs Debian's Slurm on one host of the quick lab, beside Tender and with the same nodes, until the lab ends.
set -eu
usr=/opt/slurm/usr
lib=$usr/lib/$(uname -m)-linux-gnu
PATH=$usr/sbin:$usr/bin:$PATH
printf '%s\n' "$lib" "$lib/slurm-wlm" "/opt/slurm/${lib#$usr/}" >/etc/ld.so.conf.d/slurm.conf
ldconfig -X
mkdir -p /etc/slurm /run/munge /var/slurm/state /var/slurm/spool
cd /var/slurm
await() { until "$@" >/dev/null 2>&1; do sleep 0.1; done; }

cat >/etc/slurm/slurm.conf <<END
ClusterName=tender
SlurmctldHost=head(10.77.0.1)
PluginDir=$lib/slurm-wlm
StateSaveLocation=/var/slurm/state
SlurmdSpoolDir=/var/slurm/spool
SlurmctldDebug=error
SlurmdDebug=error
SlurmdParameters=config_overrides
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=2048
GresTypes=gpu
FirstJobId=1101
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
DependencyParameters=kill_invalid_depend
AuthInfo=cred_expire=5
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=10.77.0.1
AccountingStoreFlags=job_comment
NodeName=n[1-3] NodeAddr=10.77.0.[2-4] CPUs=2 RealMemory=8192 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES
END
echo 'Name=gpu File=/dev/nvidia[0-1]' >/etc/slurm/gres.conf
(umask 077 && yes lab | head -c 128 >munge.key)
munged --key-file="$PWD/munge.key" --pid-file=/run/munge.pid --seed-file="$PWD/seed" --log-file="$PWD/munge.log"
[ "$(hostname -s)" = head ] || exec slurmd -D -d $usr/sbin/slurmstepd

database="--no-defaults --basedir=$usr --datadir=/var/slurm/database --user=root"
mariadb-install-db $database --auth-root-authentication-method=normal >/dev/null
mariadbd $database --socket=/run/database --bind-address=127.0.0.1 --innodb-flush-log-at-trx-commit=0 &
await mariadb-admin --no-defaults --socket=/run/database ping
(umask 077 && cat >/etc/slurm/slurmdbd.conf) <<END
DbdHost=head
PluginDir=$lib/slurm-wlm
DebugLevel=error
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
END
slurmdbd -D &
await sacctmgr list cluster
sacctmgr -i add cluster tender
sacctmgr -i add account ann
sacctmgr -i add user ann account=ann
exec slurmctld -D
