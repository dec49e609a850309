#!/bin/bash
# Runs a command beside a one-node Slurm that can reach only loopback, and waits for its jobs.
# Start it as root: unshare --net --uts --pid --fork --kill-child --mount-proc slurm_cluster.sh FOLDER COMMAND...
set -eu
folder=$1
shift
hostname node
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mkdir -p "$folder"/{state,spool}
mount -t tmpfs none /run
mkdir /run/munge
(umask 077 && head -c 1024 /dev/urandom >"$folder/munge.key")
munged --force --key-file="$folder/munge.key" --log-file="$folder/munge.log" --seed-file="$folder/seed"

export SLURM_CONF=$folder/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=drill
SlurmctldHost=node(127.0.0.1)
SlurmUser=root
AuthInfo=cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,bf_interval=2
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd.log
GresTypes=gpu
NodeName=node NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:2 State=UNKNOWN
PartitionName=main Nodes=node Default=YES State=UP
CONF
# Two make-believe GPUs, so that the job gets a task for each. JAX still computes on the CPU.
printf 'Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n' >"$folder/gres.conf"
slurmctld
slurmd
until sinfo --noheader --states=idle | grep -q node; do sleep 1; done

"$@"
while squeue --noheader | grep -q .; do sleep 2; done
scontrol show job
