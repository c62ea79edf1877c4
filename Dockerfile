FROM python:3.11.14-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY endstop endstop
RUN python -m venv /opt/endstop \
    && /opt/endstop/bin/pip install --no-cache-dir -c constraints.txt ".[documents,mcp,otel,postgres,s3,serve,stream]"

FROM python:3.11.14-slim-bookworm
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 10001 endstop \
    && install -d -o endstop -g endstop /app /var/lib/endstop/artifacts
COPY --from=build /opt/endstop /opt/endstop
COPY --chown=endstop:endstop examples /app/examples
ENV PATH=/opt/endstop/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /app
CMD ["endstop", "worker", "examples/refund_desk.py", "--health-port", "8080"]
