FROM python:3.15-slim AS build
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY client client
COPY server server
RUN python -m venv /opt/qomax && /opt/qomax/bin/pip install --no-cache-dir ".[postgres]"

FROM python:3.15-slim
COPY --from=build /opt/qomax /opt/qomax
RUN useradd --uid 10001 qomax && install -d -o qomax /data
USER 10001
WORKDIR /data
VOLUME /data
ENV PATH=/opt/qomax/bin:$PATH
ENV QOMAX_LISTEN=0.0.0.0:50051 QOMAX_HTTP=0.0.0.0:9464 QOMAX_DB=/data/qomax.db
EXPOSE 50051 9464
HEALTHCHECK --interval=10s --start-period=10s CMD ["python", "-m", "qomax_server.healthcheck"]
ENTRYPOINT ["qomax"]
CMD ["serve"]
