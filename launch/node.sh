#!/usr/bin/env bash
# The One Billion Word Benchmark on one bare node. Running it again resumes, on any machine.
#
#   launch/node.sh OUT [OPTION]...
#
#   OUT                s3://BUCKET/PATH or gs://BUCKET/PATH, or a folder on a disk that lasts
#   --work FOLDER      the local folder for an OUT in a bucket (default: ./bilm-node)
#   --gpus N           the GPUs that the node must have (default: 8); 0 runs on the CPU
#   --disk-gb N        the disk that the node must have (default: 60)
#   --benchmark PATH   the benchmark's archive or folder, in place of its download
#   --perplexity P     the target (default: 39.7)
#   --set KEY=VALUE    changes a setting of elmo-node, such as train.max_minutes (default: 120)
#   --launch FLAG      a flag for `bilm launch local`, such as --processes=2
set -euo pipefail

refuse() {
  echo "error: $*" >&2
  exit 2
}

out='' work=bilm-node gpus=8 disk_gb=60 text=benchmark:lm1b perplexity=39.7 launch=()
settings=(--set=train.max_minutes=120 --set=checkpoint.every_minutes=5)
while (($#)); do
  case $1 in
    -h | --help) sed -n '2,/^set /s/^# \?//p' "$0" && exit ;;
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    -*) (($# > 1)) || refuse "$1 needs a value." ;;
    *)
      [ -z "$out" ] || refuse "Name one OUT, and not also $1."
      out=${1%/}
      shift
      continue
      ;;
  esac
  case $1 in
    --work) work=$2 ;;
    --gpus) gpus=$2 ;;
    --disk-gb) disk_gb=$2 ;;
    --benchmark) text=benchmark:lm1b=$2 ;;
    --perplexity) perplexity=$2 ;;
    --set) settings+=("--set=$2") ;;
    --launch) launch+=("$2") ;;
    *) refuse "$1 is no option. See --help." ;;
  esac
  shift 2
done
[ -n "$out" ] || refuse "Name OUT, where the results go. See --help."
[[ $gpus =~ ^(0|[1-9][0-9]*)$ && $disk_gb =~ ^(0|[1-9][0-9]*)$ ]] ||
  refuse "--gpus and --disk-gb take whole numbers."

# What can be checked without Python is checked before anything is installed.
extras=() mirror=()
case $out in
  s3://*) extras+=(s3) mirror=("--set=checkpoint.mirror=$out/run") ;;
  gs://*) mirror=("--set=checkpoint.mirror=$out/run") ;;
  *://*) refuse "OUT must be a folder, or on s3:// or gs://." ;;
  *) work=$out ;;
esac
if ((gpus)); then
  drivers=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>&1) ||
    refuse "This node has no working NVIDIA driver: $drivers"
  found=$(wc -l <<<"$drivers")
  ((found >= gpus)) || refuse "This node has $found GPUs, and not $gpus. --gpus $found uses those."
  ((${drivers%%.*} >= 525)) || refuse "NVIDIA's driver is ${drivers%%.*}, and JAX needs 525 or later."
  if ((${drivers%%.*} >= 580)); then extras+=(cuda); else extras+=(cuda12); fi
else
  export JAX_PLATFORMS=cpu
fi
python=${PYTHON:-python3}
"$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' ||
  refuse "This needs Python 3.11 or later, with its venv module. Name one in PYTHON."
mkdir -p -- "$work" || refuse "$work cannot be made."
work=$(realpath -- "$work")
[ -e "$work/.bilm-node" ] || [ -z "$(ls -A "$work")" ] || refuse "$work already holds other files."
room_kb=$(($(df -Pk "$work" | awk 'NR == 2 {print $4}') + $(du -sk "$work" | cut -f1)))
((room_kb * 1024 >= disk_gb * 10 ** 9)) ||
  refuse "$work has room for $((room_kb * 1024 / 10 ** 9)) GB, and the run needs $disk_gb."
touch "$work/.bilm-node" || refuse "$work cannot be written."
export PYTHONSAFEPATH=1 # the jobs import the installed package, and none in this folder
export BILM_CACHE=${BILM_CACHE:-$work/cache}

if [ ! -e "$work/venv/installed-${extras[*]}" ]; then
  checkout=$(realpath "$(dirname "$0")/..")
  "$python" -m venv "$work/venv"
  "$work/venv/bin/pip" install --quiet --no-compile --constraint "$checkout/requirements.txt" \
    "$checkout${extras:+[$(IFS=, && echo "${extras[*]}")]}"
  touch "$work/venv/installed-${extras[*]}"
fi
bilm=$work/venv/bin/bilm

# stage [--unless PATH] NAME COMMAND... runs a command of bilm, and adds up its minutes in OUT.
stage() { "$bilm" node stage --out "$out" "$@"; }
# field FILE KEY prints a value of a JSON object, or a list's items on a line each.
field() { "$bilm" node field "$@"; }

"$bilm" node check "$out" elmo-node "${settings[@]}" --run "$work/run" --gpus "$gpus" \
  --install-seconds "$SECONDS"
stage --unless "$work/corpus/corpus.json" prepare prepare "$text" --out "$work/corpus"
job=(elmo-node --data "$work/corpus" --json)

if [ ! -e "$work/doctor.json" ]; then
  stage doctor launch local "${launch[@]}" -- \
    doctor "${job[@]}" "${settings[@]}" --out "$work/doctor" >"$work/doctor.partial"
  mv "$work/doctor.partial" "$work/doctor.json"
fi
chosen=$(field "$work/doctor.json" fastest)
fastest=()
for setting in $chosen; do fastest+=("--set=$setting"); done

# Exit code 4 says that the target was missed. The best model is still evaluated and exported.
ending=0
stage reach launch local "${launch[@]}" -- \
  reach "${job[@]}" "${fastest[@]}" "${settings[@]}" "${mirror[@]}" \
  --out "$work/run" --perplexity "$perplexity" >"$work/reach.json" || ending=$?
((ending == 0 || ending == 4)) || exit "$ending"
step=$(field "$work/reach.json" step)

evaluation=$work/evaluation-$step.json
if [ ! -e "$evaluation" ]; then
  stage evaluate eval "$work/run" "$text" --json >"$evaluation.partial"
  mv "$evaluation.partial" "$evaluation"
fi
stage --unless "$out/export-$step/model.json" export export "$work/run" --out "$out/export-$step"
"$bilm" node report "$out" --run "$work/run" --reach "$work/reach.json" --evaluation "$evaluation"
exit "$ending"
