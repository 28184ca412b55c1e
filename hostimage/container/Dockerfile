# A template for EC2 Image Builder. The Pulumi program first fills in the names in capitals.
# Image Builder names the parent image by tag. The final stage pins the same image by digest.
FROM {{{ imagebuilder:parentImage }}} AS by-tag
FROM ${PARENT_IMAGE}
${PROXY_ARGUMENTS}

RUN rm -f /etc/apt/sources.list.d/* \
    && printf '${DEBIAN_SOURCES}\n' >/etc/apt/sources.list \
    && printf 'Acquire::Check-Valid-Until "false";\nAcquire::Retries "5";\n' >/etc/apt/apt.conf.d/pinned \
    && apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl

{{{ imagebuilder:environments }}}
{{{ imagebuilder:components }}}

# Image Builder's wrapper around the components installs sudo.
RUN ! command -v sudo || SUDO_FORCE_REMOVE=yes apt-get purge -y sudo

ENV PATH=/opt/fireyard/venv/bin:/usr/sbin:/usr/bin:/sbin:/bin PYTHONUNBUFFERED=1
WORKDIR /
USER 10001:10001
CMD ["fireyard", "--help"]
