# From the top of the checkout:
#   docker build -f launch/Dockerfile --build-arg ACCELERATOR=cuda -t REGISTRY/bilm-jax .
# ACCELERATOR is cuda or tpu. JAX's wheels bring their own CUDA libraries.
FROM python:3.11-slim
ARG ACCELERATOR=cuda
WORKDIR /opt/bilm-jax
COPY pyproject.toml README.md requirements.txt ./
COPY bilm_jax bilm_jax
COPY configs configs
COPY data data
COPY launch launch
RUN pip install --no-cache-dir --constraint requirements.txt ".[${ACCELERATOR}]"
WORKDIR /
ENTRYPOINT ["bilm"]
