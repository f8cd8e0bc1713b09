# Targets: cpu (the default) and cuda. One image runs every service: its arguments are kvrelay's.
# The CUDA libraries come in torch's wheels, so both targets start from the same plain image.
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS installer
ENV VIRTUAL_ENV=/opt/kvrelay \
    UV_COMPILE_BYTECODE=1 \
    UV_NO_CACHE=1 \
    UV_PYTHON_DOWNLOADS=never
RUN pip install --no-cache-dir uv==0.13.8 && uv venv "$VIRTUAL_ENV"
WORKDIR /source

# The dependencies have stages of their own, so that a change of code rebuilds one small layer.
FROM installer AS cpu-dependencies
COPY pyproject.toml constraints.txt ./
RUN uv pip install --constraints constraints.txt --requirements pyproject.toml --torch-backend cpu

FROM installer AS cuda-dependencies
COPY pyproject.toml constraints.txt ./
RUN uv pip install --constraints constraints.txt --requirements pyproject.toml --extra gpu

FROM installer AS package
RUN apt-get update && apt-get install -y --no-install-recommends g++
COPY pyproject.toml README.md LICENSE ./
COPY kernels kernels
COPY services services
COPY shared shared
RUN uv pip install --no-deps .

FROM ${PYTHON_IMAGE} AS runtime
# As process 1, a worker would ignore SIGTERM while it loads, so tini takes that place.
RUN apt-get update && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 kvrelay \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /tmp kvrelay \
    && install -d -o 10001 -g 10001 -m 2775 /cache
COPY --chmod=755 deploy/entrypoint.sh /usr/local/bin/entrypoint.sh
# Only /cache and /tmp are written to.
ENV PATH=/opt/kvrelay/bin:$PATH \
    HOME=/tmp \
    USER=kvrelay \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    PYTHONUNBUFFERED=1
EXPOSE 8000
ENTRYPOINT ["tini", "-s", "--", "entrypoint.sh"]
CMD ["--help"]

FROM runtime AS cuda
# Triton compiles its launchers with a C compiler at run time. The rest is for RDMA devices.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev ibverbs-providers ibverbs-utils \
    && rm -rf /var/lib/apt/lists/*
# Some clusters mount the driver at /usr/local/nvidia and leave the search paths to the image.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
COPY --from=cuda-dependencies /opt/kvrelay /opt/kvrelay
COPY --from=package /opt/kvrelay /opt/kvrelay
USER 10001:10001

FROM runtime AS cpu
COPY --from=cpu-dependencies /opt/kvrelay /opt/kvrelay
COPY --from=package /opt/kvrelay /opt/kvrelay
USER 10001:10001
