# No torch, so it starts from Debian itself. The download stage is thrown away, with its CA bundle.
ARG PARENT=debian:bookworm-slim
FROM $PARENT AS python
RUN apt-get update \
 && apt-get install -y --no-install-recommends python3 ca-certificates \
 && rm -rf /var/lib/apt/lists/*

FROM python AS download
LABEL runner.discard=true
ARG SSL_CERT_FILE UV_DEFAULT_INDEX
RUN apt-get update && apt-get install -y --no-install-recommends python3-pip
COPY . /context
RUN pip install --no-cache-dir --no-deps --require-hashes --target /opt/packages -r /context/requirements.lock \
      ${SSL_CERT_FILE:+--cert $SSL_CERT_FILE} ${UV_DEFAULT_INDEX:+--index-url $UV_DEFAULT_INDEX}

FROM python
COPY --from=download /opt/packages /opt/packages
RUN echo /opt/packages > "$(python3 -c 'import site; print(site.getsitepackages()[0])')/runner.pth"
