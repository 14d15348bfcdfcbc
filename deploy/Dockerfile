# From the repository's root:
#   docker build --file deploy/Dockerfile --target server --tag sealfed-server .
#   docker build --file deploy/Dockerfile --target site --tag sealfed-site .
FROM python:3.11-slim-bookworm AS base
# torch and matplotlib want a user's name and a home to keep caches in, whatever the user id.
ENV PATH=/opt/sealfed/bin:$PATH PIP_NO_CACHE_DIR=1 HOME=/tmp USER=sealfed
RUN install --directory --owner 10001 --group 10001 /study/run
WORKDIR /study
COPY . /src
HEALTHCHECK --start-period=2m CMD ["sealfed", "status", "/study/run"]
ENTRYPOINT ["sealfed"]

FROM base AS server
RUN /src/deploy/install-server.sh /opt/sealfed
USER 10001:10001
EXPOSE 9443

FROM base AS site
RUN python3 -m venv /opt/sealfed \
    && /opt/sealfed/bin/pip install --constraint /src/constraints.txt /src
USER 10001:10001
