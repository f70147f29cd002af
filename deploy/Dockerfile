# The GPU image, for replicas and for the Jobs of a GPU class. Dockerfile.cpu is for the rest.
# Build from the repository root: docker build -f deploy/Dockerfile -t IMAGE .
FROM vllm/vllm-openai:v0.35.0

RUN useradd --uid 10001 --create-home --home-dir /var/lib/paddock paddock

# vLLM pins other versions of torch and FastAPI, so Paddock gets its own virtual environment.
# That environment is first on the PATH, and the base image's `vllm` is still found after it.
# The base image's UV_OVERRIDE would replace the NCCL that our torch pins with vLLM's.
COPY . /src
RUN uv venv --python python3 /opt/paddock \
 && env -u UV_OVERRIDE uv pip install --python /opt/paddock --no-cache --compile-bytecode \
      --constraint /src/constraints.txt "/src[cluster]" \
 && rm -rf /src

ENV PATH=/opt/paddock/bin:$PATH PYTHONUNBUFFERED=1 PYTHONSAFEPATH=1
USER 10001
WORKDIR /var/lib/paddock
ENTRYPOINT []
CMD ["paddock", "--help"]
