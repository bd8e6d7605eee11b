# vllm-cann for a host with Ascend cards. docs/ascend.md says how to build and run it.
# CHIP is the name in the tags of Huawei's CANN images: 910b for the A2, a3, or 310p.
ARG CHIP=910b
ARG BASE=ascendai/cann:9.2.0-${CHIP}-ubuntu22.04-py3.11
FROM ${BASE}

RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m pip install --no-cache-dir uv==0.13.15

# From this folder, uv leaves out the CUDA libraries and Triton, as pyproject.toml lists them.
WORKDIR /opt/vllm-cann
COPY . .
RUN uv pip install --system --no-cache --torch-backend cpu . && rm -rf build

WORKDIR /
# Only the 310P needs NNAL, so the other chips' base images may lack it.
ENV NNAL_SCRIPT=/usr/local/Ascend/nnal/atb/set_env.sh
ENTRYPOINT ["bash", "-c", "source /usr/local/Ascend/ascend-toolkit/set_env.sh && if [ -f $NNAL_SCRIPT ]; then source $NNAL_SCRIPT; fi && exec \"$@\"", "--"]
CMD ["vllm-cann", "selftest"]
