# docker build -t logprobe .                              For CPUs.
# docker build -t logprobe --build-arg EXTRAS='[torch]' .  For NVIDIA GPUs.
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.12-slim
ARG EXTRAS=""
# Triton compiles a small launcher in C as it runs.
RUN case "$EXTRAS" in *torch*) apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists ;; esac
RUN --mount=from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/*.whl)$EXTRAS"
RUN useradd --create-home logprobe && install -d -o logprobe /models
USER logprobe
ENV HF_HOME=/models
VOLUME /models
EXPOSE 8000
ENTRYPOINT ["logprobe"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0"]
