# One image for the API, the workers, Prefect's server, the flows and the replicas.
# Build from the repository root: docker build -f deploy/Dockerfile -t IMAGE .
FROM vllm/vllm-openai:v0.35.0

# vLLM pins other versions of torch and FastAPI, so Paddock gets its own virtual environment.
# That environment is first on the PATH, and the base image's `vllm` is still found after it.
COPY . /src
RUN uv venv --python python3 /opt/paddock \
 && uv pip install --python /opt/paddock --no-cache --compile-bytecode \
      --constraint /src/constraints.txt "/src[cluster]" \
 && useradd --uid 10001 --create-home --home-dir /var/lib/paddock paddock \
 && rm -rf /src

ENV PATH=/opt/paddock/bin:$PATH PYTHONUNBUFFERED=1 PYTHONSAFEPATH=1
USER 10001
WORKDIR /var/lib/paddock
ENTRYPOINT []
CMD ["paddock", "--help"]
