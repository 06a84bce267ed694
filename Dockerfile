FROM python:3.14-slim AS build
WORKDIR /source
COPY pyproject.toml README.md requirements-dev.txt ./
# relay/sql is a link to this folder, and the wheel takes its files.
COPY sql sql
COPY relay relay
# The constraints are the versions that the tests ran on. None of the development tools is installed.
RUN python -m venv --without-pip /opt/relay \
 && python -m pip --python /opt/relay/bin/python install --no-cache-dir --constraint requirements-dev.txt .[registry]

FROM python:3.14-slim
COPY --from=build /opt/relay /opt/relay
ENV PATH=/opt/relay/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    RELAY_HTTP_LISTEN=0.0.0.0:9470
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 9470
# Process 1 gets only the signals that it has a handler for. Python has one for SIGINT from its start, so this also
# ends a migration, or a daemon that is still loading. A running daemon takes it as it takes SIGTERM.
STOPSIGNAL SIGINT
ENTRYPOINT ["relay"]
CMD ["run"]
