ARG PARENT
FROM $PARENT AS download
LABEL runner.discard=true
ARG INSTALL_OPTIONS SSL_CERT_FILE UV_DEFAULT_INDEX
COPY . /context
RUN uv pip install --no-cache --compile-bytecode --target /opt/packages \
      $INSTALL_OPTIONS -r /context/requirements.lock

FROM $PARENT
COPY --from=download /opt/packages /opt/packages
