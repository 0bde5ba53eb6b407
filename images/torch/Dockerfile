# Python, uv and torch: the parent of every other image.
# Downloads happen in a stage that is thrown away, so CA bundles and index credentials stay out.
ARG PARENT=debian:bookworm-slim
FROM $PARENT AS python
RUN apt-get update \
 && apt-get install -y --no-install-recommends python3 ca-certificates \
 && rm -rf /var/lib/apt/lists/*

FROM python AS download
LABEL runner.discard=true
ARG INSTALL_OPTIONS SSL_CERT_FILE UV_DEFAULT_INDEX
RUN apt-get update && apt-get install -y --no-install-recommends python3-pip
COPY . /context
RUN pip install --no-cache-dir --target /opt/uv uv==0.14.0 \
      ${SSL_CERT_FILE:+--cert $SSL_CERT_FILE} ${UV_DEFAULT_INDEX:+--index-url $UV_DEFAULT_INDEX} \
 && /opt/uv/bin/uv pip install --no-cache --compile-bytecode --target /opt/torch \
      $INSTALL_OPTIONS -r /context/requirements.lock

FROM python
COPY --from=download /opt/uv/bin/uv /usr/local/bin/uv
COPY --from=download /opt/torch /opt/torch
RUN printf '/opt/packages\n/opt/torch\n' > "$(python3 -c 'import site; print(site.getsitepackages()[0])')/runner.pth"
