#!/bin/sh
# Fits one shard in each task of a Slurm job array, and merges them once all have succeeded.
#
#   slurm-array.sh 'data/*.h5' model.h5 16 -k 50 --scale
#
# Give sbatch's options in its own variables, such as SBATCH_PARTITION and SBATCH_TIMELIMIT.
set -eu
export INPUTS="$1" MODEL="$2" SHARDS="$3"
shift 3
mkdir -p "$MODEL.parts"

# A task that is requeued resumes from its checkpoint.
array=$(sbatch --parsable --requeue --array "0-$((SHARDS - 1))" --output "$MODEL.parts/%a.log" /dev/stdin "$@" <<'JOB'
#!/bin/sh
exec streampca fit "$INPUTS" --shard "$SLURM_ARRAY_TASK_ID/$SHARDS" \
    -o "$MODEL.parts/$SLURM_ARRAY_TASK_ID-of-$SHARDS.h5" --overwrite "$@"
JOB
)

sbatch --dependency "afterok:${array%%;*}" --output "$MODEL.parts/merge.log" <<'JOB'
#!/bin/sh
exec streampca merge "$MODEL.parts/*-of-$SHARDS.h5" -o "$MODEL"
JOB
