# Qwen Fast as a service. From the repository's root, with a checkout of ComfyUI that has no models in it:
#
#     docker build -f container/Dockerfile --build-context comfyui=/path/to/ComfyUI -t qwen-fast .
#
# docs/serving.md says how to warm it and run it.

# Any Debian or Ubuntu image whose Python has pip and its headers. A PyTorch that it has already is kept.
ARG BASE=python:3.12-slim
FROM ${BASE}

# Triton builds its launchers at run time, with a C compiler. The NVIDIA runtime mounts the driver's library.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY --from=comfyui requirements.txt /opt/ComfyUI/
RUN python -m pip install --no-cache-dir -r /opt/ComfyUI/requirements.txt

COPY --from=comfyui . /opt/ComfyUI
RUN --mount=target=/source,rw \
    python -m pip install --no-cache-dir '/source[serve]' \
    && qwen-fast install --comfyui /opt/ComfyUI \
    && python -m compileall -q /opt/ComfyUI \
    && useradd --create-home qwen \
    && install -d -o qwen /cache

USER qwen
ENV COMFYUI_PATH=/opt/ComfyUI NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000

# Healthy while at least one replica is warm. The first start reads the models, and may compile.
HEALTHCHECK --start-period=15m --interval=30s --timeout=10s \
    CMD ["python", "-c", "import urllib.request as web; web.build_opener(web.ProxyHandler({})).open('http://127.0.0.1:8000/health')"]

ENTRYPOINT ["qwen-fast"]
CMD ["serve", "/workflows/warm-up.json", "--cache", "/cache", "--listen", "0.0.0.0"]
