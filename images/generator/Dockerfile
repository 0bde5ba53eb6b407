# Also builds the layer that holds the requirements of a user's model.
ARG PARENT
FROM $PARENT AS compiler
# torch.compile builds C and C++ at run time.
RUN command -v g++ || (apt-get update \
 && apt-get install -y --no-install-recommends g++ python3-dev \
 && rm -rf /var/lib/apt/lists/*)

FROM compiler AS download
LABEL runner.discard=true
ARG INSTALL_OPTIONS SSL_CERT_FILE UV_DEFAULT_INDEX
COPY . /context
RUN uv pip install --no-cache --compile-bytecode --target /opt/added \
      $INSTALL_OPTIONS -r /context/requirements.lock

FROM compiler
COPY --from=download /opt/added /opt/packages
