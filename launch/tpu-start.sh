# Runs on every worker. The job outlives this connection, and leaves its exit code in a file.
set -e
cd ~/bilm-jax
if [ -e pid ] && [ ! -e exit-code ]; then
  kill -KILL -- "-$(cat pid)" 2>/dev/null || true
fi
rm -f exit-code
BILM_COORDINATOR=auto setsid bash -c \
  'trap : TERM; "$@"; echo $? >exit-code.new; mv exit-code.new exit-code' \
  job venv/bin/python -m bilm_jax @{command} </dev/null >>train.log 2>&1 &
echo $! >pid
