# The image of the chart's sidecar, sync and gateway. Triton itself runs in NVIDIA's image, unchanged.
#
#   docker build -f deploy/Dockerfile -t REGISTRY/mlflow-triton:1.1.0 .
FROM mambaorg/micromamba:2 AS micromamba

FROM python:3.12-slim
# The chart copies micromamba and uv from here into Triton's pods. pip puts uv beside it.
COPY --from=micromamba /bin/micromamba /usr/local/bin/micromamba
COPY setup.py pyproject.toml README.md LICENSE triton_flavor.py /src/
COPY mlflow_triton /src/mlflow_triton
# With onnxruntime, sync tries an ONNX model on its input example before any replica loads it.
RUN pip install --no-cache-dir /src onnxruntime && rm -r /src
ENV MLFLOW_TRITON_CACHE=/tmp/cache MLFLOW_DISABLE_TELEMETRY=true
USER 1000:1000
ENTRYPOINT ["mlflow-triton"]
