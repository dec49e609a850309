# Runs on every worker of a new slice, with bilm-jax.tar.gz in the home folder.
set -e
cd
rm -rf bilm-jax
mkdir bilm-jax
tar -xzf bilm-jax.tar.gz -C bilm-jax
cd bilm-jax
# The images' own Python is too old, so uv fetches one.
python3 -m pip install --quiet --target tools uv
tools/bin/uv venv --quiet --python @{python_version} venv
tools/bin/uv pip install --quiet --python venv --requirement requirements.txt
