# One image for a Ray cluster's nodes (docs/scaling.md), and for Prefect's Docker and Kubernetes jobs (docs/operating.md).
# torch's usual build brings its own CUDA libraries, so the nodes need only NVIDIA's driver. The pinned torch is built
# for CUDA 13, which needs driver 580 or newer.
FROM python:3.11-slim

# KubeRay's health checks call wget, torch.compile needs a compiler, and Prefect's git_clone needs git.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ git tini wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/keepbest
ARG EXTRAS=transformers,azure,gcs
RUN pip install --no-cache-dir --constraint /opt/keepbest/constraints.txt "/opt/keepbest[${EXTRAS}]"

# Add your own recipe's packages here.

RUN useradd --create-home --uid 1000 ray
USER ray
WORKDIR /home/ray
ENV RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the node's driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
# Prefect's command does not collect orphaned processes, which is the duty of a container's first process.
ENTRYPOINT ["tini", "--"]
