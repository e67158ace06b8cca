# docker build --target cpu --tag tokenloom:cpu --build-arg TORCH_CPU_INDEX=<PyTorch's index of CPU builds> .
# docker build --target cuda --tag tokenloom:cuda .
ARG PYTHON=python:3.11-slim-bookworm

FROM ${PYTHON} AS tools
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt .

# Torch has a layer of its own, so that a change to the source does not fetch it again.
FROM tools AS build-cpu
# Without it, torch comes from pip's usual index, and brings several GB of CUDA libraries.
ARG TORCH_CPU_INDEX
RUN pip install --constraint constraints.txt ${TORCH_CPU_INDEX:+--no-deps --index-url "$TORCH_CPU_INDEX"} torch
COPY . .
RUN pip install --constraint constraints.txt ".[media]"

# Torch brings the CUDA libraries and Triton. The driver comes from the host.
FROM tools AS build-cuda
RUN pip install --constraint constraints.txt torch
COPY . .
RUN pip install --constraint constraints.txt ".[media]"

FROM ${PYTHON} AS runtime
RUN useradd --uid 10001 --create-home --home-dir /data tokenloom
# Downloads, converted tokenizers and compiled kernels all go to /data.
ENV PATH=/opt/venv/bin:$PATH HOME=/data HF_HOME=/data HOSTNAME=0.0.0.0 PORT=8080
WORKDIR /data
USER 10001
EXPOSE 8080 3001
ENTRYPOINT ["tokenloom"]
CMD ["serve"]

FROM runtime AS cuda
# Triton compiles its launchers when it starts.
USER 0
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
USER 10001
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=build-cuda /opt/venv /opt/venv

FROM runtime AS cpu
COPY --from=build-cpu /opt/venv /opt/venv
